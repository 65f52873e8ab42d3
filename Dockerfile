FROM rust:1.88-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/weir-gateway --root /weir

FROM debian:bookworm-slim
# The root certificates are for an https upstream, and for Redis over TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /weir/bin/weir /usr/local/bin/
# Kubernetes can tell that a user is not root only if it is given as a number.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["weir"]
CMD ["serve", "/etc/weir/weir.toml"]
