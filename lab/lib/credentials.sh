# shellcheck shell=bash
# The lab's certificate authority, and the kubeconfigs of the administrator and the nodes.

PKI=$LAB/pki
YEAR=$((365 * 24 * 3600))

new_key() { openssl ecparam -name prime256v1 -genkey -noout; }
asn1_time() { date -u -d "$1 seconds" +%y%m%d%H%M%SZ; }

# Prints a certificate and then its key. `openssl ca` is the one way to an expiry finer than a day.
issue_certificate() ( # SUBJECT SECONDS EXTENSION...
  work=$(mktemp -d -p "$PKI")
  trap 'rm -r "$work"' EXIT
  cd "$work" || exit
  touch index
  printf '%s\n' '[ca]' default_ca=lab '[lab]' database=index serial=serial new_certs_dir=. default_md=sha256 \
    policy=names x509_extensions=extensions '[names]' organizationName=optional commonName=supplied \
    '[extensions]' basicConstraints=critical,CA:FALSE keyUsage=critical,digitalSignature "${@:3}" >config
  new_key >key
  openssl req -new -key key -subj "$1" -out request
  openssl ca -batch -notext -rand_serial -config config -cert "$PKI/ca.crt" -keyfile "$PKI/ca.key" -in request \
    -startdate "$(asn1_time -300)" -enddate "$(asn1_time "+$2")" 2>log || die "openssl: $(<log)"
  cat key
)

kubeconfig() { # USER, then the lines of its credential
  cat <<END
apiVersion: v1
kind: Config
current-context: lab
clusters:
- name: lab
  cluster:
    server: https://$API_ADDRESS:443
    certificate-authority-data: $(base64 -w0 "$PKI/ca.crt")
contexts:
- name: lab
  context:
    cluster: lab
    user: $1
users:
- name: $1
  user:
$(printf '    %s\n' "${@:2}")
END
}

# The API server reads its tokens once, so each user gets one before it starts.
add_token() { # USER GROUP
  echo "$(openssl rand -hex 16),$1,$1,$2" >>"$PKI/tokens.csv"
}

token_of() { awk -F, -v user="$1" '$2 == user { print $1 }' "$PKI/tokens.csv"; }

create_pki() {
  mkdir -m 700 "$PKI"
  new_key >"$PKI/ca.key"
  openssl req -x509 -new -key "$PKI/ca.key" -subj /CN=lab-ca -days 3650 -out "$PKI/ca.crt"
  issue_certificate /CN=kube-apiserver "$YEAR" extendedKeyUsage=serverAuth \
    "subjectAltName=IP:$API_ADDRESS,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc" \
    >"$PKI/apiserver.pem"
  new_key >"$PKI/service-accounts.key"
  add_token admin system:masters
  kubeconfig admin "token: $(token_of admin)" | write_file 600 "$LAB/admin.conf"
}

use_certificate() { # NODE SECONDS
  local current=$KUBELET_ROOT/pki/kubelet-client-current.pem stamp=$EPOCHSECONDS dated pem
  # Two in one second still get a file each.
  while
    dated=$KUBELET_ROOT/pki/kubelet-client-$(date -u -d "@$stamp" +%F-%H-%M-%S).pem
    [[ -e $DISK$dated ]]
  do stamp=$((stamp + 1)); done
  pem=$(issue_certificate "/O=system:nodes/CN=system:node:$1" "$2" extendedKeyUsage=clientAuth)
  write_file 600 "$DISK$dated" <<<"$pem"
  ln -sfn "$dated" "$DISK$current.new"
  mv -fT "$DISK$current.new" "$DISK$current"
  grep -qsF "$current" "$DISK$KUBELET_KUBECONFIG" ||
    kubeconfig "system:node:$1" "client-certificate: $current" "client-key: $current" |
    write_file 600 "$DISK$KUBELET_KUBECONFIG"
}

use_exec_plugin() { # NODE SECONDS
  local plugin=/etc/kubernetes/exec-plugin api=client.authentication.k8s.io/v1
  write_file 700 "$DISK$plugin" <<END
#!/bin/sh
date -u +%FT%TZ >>/run/exec-plugin.calls
printf '{"apiVersion": "$api", "kind": "ExecCredential", "status": {"token": "%s", "expirationTimestamp": "%s"}}\n' \\
  $(token_of "system:node:$1") "\$(date -u -d '+$2 seconds' +%FT%TZ)"
END
  kubeconfig "system:node:$1" exec: "  apiVersion: $api" "  command: $plugin" "  interactiveMode: Never" |
    write_file 600 "$DISK$KUBELET_KUBECONFIG"
}

set_credential() { # NODE certificate|exec [SECONDS]
  [[ ${3:-1} =~ ^[1-9][0-9]{0,8}$ ]] || die "'$3' is not a number of seconds"
  read_node_layout "$1"
  case $2 in
    certificate) use_certificate "$1" "${3:-$YEAR}" ;;
    exec) use_exec_plugin "$1" "${3:-900}" ;;
    *) die "a credential is 'certificate' or 'exec', not '$2'" ;;
  esac
}
