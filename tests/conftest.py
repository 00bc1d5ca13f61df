import os

from hypothesis import settings

os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
