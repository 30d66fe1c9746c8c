# The image of every node. Build it from the repository's root:
#   docker build -f cluster/Dockerfile -t IMAGE .
FROM rayproject/ray:2.61.0-py311-gpu

WORKDIR /home/ray/app
COPY --chown=ray pyproject.toml constraints.txt README.md ./
COPY --chown=ray feeds feeds
# The head's autoscaler talks to Compute Engine through google-api-python-client.
RUN pip install --no-cache-dir -c constraints.txt ".[cluster,tokenizers]" google-api-python-client
COPY --chown=ray jobs jobs
WORKDIR /home/ray
