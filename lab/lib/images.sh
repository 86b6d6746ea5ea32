# shellcheck shell=bash
# Images made from the machine's own programs, so that no registry is needed.

image_architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "the lab runs on amd64 and arm64 only" ;;
  esac
}

# Packs a folder as a one-layer archive in `docker save` format.
pack_image() { # NAME FOLDER ENTRYPOINT_JSON
  local work=$LAB/images/$1.parts architecture
  architecture=$(image_architecture)
  mkdir "$work"
  tar -C "$2" -cf "$work/layer.tar" .
  cat >"$work/config.json" <<END
{"architecture": "$architecture", "os": "linux", "config": {"Entrypoint": $3, "Env": ["PATH=/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)"]}}
END
  cat >"$work/manifest.json" <<END
[{"Config": "config.json", "RepoTags": ["lab.local/$1:1", "docker.io/library/$1:1"], "Layers": ["layer.tar"]}]
END
  tar -C "$work" -cf "$LAB/images/$1.tar" layer.tar config.json manifest.json
  rm -r "$work"
}

add_busybox() { # FOLDER
  mkdir -p "$1/bin" "$1/etc"
  mkdir -m 1777 "$1/tmp"
  cp "$(type -P busybox)" "$1/bin/busybox"
  chroot "$1" /bin/busybox --install -s /bin
  printf '%s\n' root:x:0:0::/:/bin/sh nobody:x:65534:65534::/:/bin/false >"$1/etc/passwd"
  printf '%s\n' root:x:0: nogroup:x:65534: nobody:x:65534: >"$1/etc/group"
}

add_nginx() { # FOLDER
  local nginx library
  nginx=$(type -P nginx)
  cp "$nginx" "$1/bin/nginx"
  for library in $(ldd "$nginx" | grep -o '/[^ ]*'); do install -D "$library" "$1$library"; done
  # The paths built into nginx, open to whichever user a test runs it as.
  install -d -m 1777 "$1"/{run,var/log/nginx,var/lib/nginx,var/lib/nginx/tmp}
  ln -s ../run "$1/var/run"
}

build_images() {
  local root=$LAB/images/root
  add_busybox "$root"
  pack_image pause "$root" '["sleep", "inf"]'
  pack_image busybox "$root" null
  add_nginx "$root"
  pack_image nginx "$root" null
  rm -r "$root"
}

# Through standard input, since a node may not see the archive's folder.
import_image() { # NODE TAR
  on "$1" ctr --namespace k8s.io images import - <"$2" >/dev/null
  # containerd does not sync what it unpacks, so a power cut could leave an image of empty files.
  ! is_vm "$1" || on "$1" sync
}

load_image() { # TAR
  local node
  [[ -f $1 ]] || die "there is no file $1"
  for node in $(node_names); do
    if is_running "$node"; then import_image "$node" "$1"; else say "$node is halted, and does not get $1"; fi
  done
}
