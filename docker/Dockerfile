# docker buildx build --platform linux/amd64,linux/arm64 -f docker/Dockerfile -t IMAGE --push .
FROM rust:1.95-trixie AS build
RUN apt-get update && apt-get install -y --no-install-recommends nftables iptables ipset netbase
WORKDIR /src
COPY . .
RUN cargo build --release --locked && docker/assemble target/release/edgegate /rootfs

FROM scratch
COPY --from=build /rootfs /
# A copy from outside a build stage belongs to root, and the gateway must write its state folder.
COPY --from=build --chown=65532:65532 /rootfs/var/lib /var/lib
ENV PATH=/usr/bin:/usr/sbin
USER 65532:65532
ENTRYPOINT ["/usr/bin/edgegate"]
CMD ["serve"]
