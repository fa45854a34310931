FROM python:3.13.7-slim-bookworm

COPY pyproject.toml constraints.txt README.md /src/
COPY protocols /src/protocols
COPY bus /src/bus
COPY agents /src/agents
COPY facade /src/facade
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[postgres,http]" \
    && rm -r /src \
    && useradd --uid 10001 --create-home fiamme \
    && install -d -o fiamme /app /app/.fiamme

WORKDIR /app
COPY examples examples
USER fiamme
ENV PYTHONUNBUFFERED=1
CMD ["fiamme", "run", "examples/night_shift.py", "--http", "0.0.0.0:9464"]
