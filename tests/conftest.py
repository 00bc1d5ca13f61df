import os

from hypothesis import settings

os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
# Otherwise LiteLLM fetches its price list when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LANGSMITH_TRACING"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
