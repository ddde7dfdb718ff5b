FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/pgsub && /opt/pgsub/bin/pip install --no-cache-dir '/source[fetch]'
# This pg_dump reads every server up to its own version.
ENV PGSUB_CACHE=/opt/pgsub/programs
RUN /opt/pgsub/bin/python -c 'from pgsub.pg import programs; programs.find(["pg_dump", "pg_dumpall"], [18])'
RUN /opt/pgsub/bin/pip uninstall -y py-rattler && /opt/pgsub/bin/pgsub --version | grep compiled

FROM python:3.13-slim
COPY --from=build /opt/pgsub /opt/pgsub
ENV PATH=/opt/pgsub/bin:/opt/pgsub/programs/18/bin:$PATH
RUN useradd --uid 10001 --no-create-home pgsub
USER 10001
ENTRYPOINT ["pgsub"]
CMD ["--help"]
