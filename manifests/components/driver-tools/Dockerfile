# The root of the ready-made drivers, for nodes that lack their tools. jq and mount.cifs are for FlexVolume drivers.
# docker build -t registry.example/driver-tools:0.2.0 manifests/components/driver-tools
FROM docker.io/library/debian:13-slim
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      btrfs-progs ca-certificates cifs-utils e2fsprogs fuse3 git glusterfs-client jq lvm2 mount \
      thin-provisioning-tools udev util-linux xfsprogs \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists /usr/share/doc /usr/share/locale /usr/share/man
