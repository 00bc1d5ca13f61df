# GPU: docker build -t haltline .
# CPU: docker build -t haltline:cpu --build-arg BASE=vllm/vllm-openai-cpu:v0.32.0 .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

USER root
COPY pyproject.toml README.md /opt/haltline/
COPY haltline /opt/haltline/haltline
# xgboost and xgboost-cpu own the same files, so an image that has the first keeps it.
RUN if python3 -m pip show --quiet xgboost; then \
    sed -i 's/"xgboost-cpu/"xgboost/' /opt/haltline/pyproject.toml; fi
# No extra, so the image keeps its own vLLM and torch.
RUN python3 -m pip install --no-cache-dir /opt/haltline \
    && useradd --uid 10001 --user-group --create-home haltline \
    && install -d -o haltline -g haltline /home/haltline/.cache /var/log/haltline

ENV HOME=/home/haltline
USER 10001:10001
WORKDIR /home/haltline
EXPOSE 8000

# The first start downloads the model, compiles it and runs the self-test.
HEALTHCHECK --interval=15s --timeout=5s --start-period=20m --retries=3 \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

ENTRYPOINT ["haltline"]
CMD ["serve", "--host", "0.0.0.0"]
