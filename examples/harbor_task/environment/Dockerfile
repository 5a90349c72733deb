FROM debian:bookworm-slim
ENV ANSWER=/app/out/sum.txt
WORKDIR /app
COPY numbers.txt .
RUN mkdir out
