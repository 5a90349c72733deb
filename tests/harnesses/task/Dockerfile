FROM python
COPY server /opt/server
COPY git /opt/git
COPY git.sh /usr/local/bin/git
COPY sums.py check.py /testbed/
WORKDIR /testbed
ENV PYTHONDONTWRITEBYTECODE=1
RUN printf '#!/bin/sh\nPYTHONPATH=/opt/server exec python3 -m swerex "$@"\n' >/usr/local/bin/swerex-remote \
    && chmod +x /usr/local/bin/git /usr/local/bin/swerex-remote \
    && git init --quiet && git add . && git -c user.name=task -c user.email=task@invalid commit --quiet -m Start
