#!/usr/bin/env bash
# Makes a CA and two serving certificates for trying `webhook-guard serve` by hand.
#
#   certs/generate.sh [FOLDER] [NAME...]
#
# FOLDER (default: this one) gets ca.crt, guard.crt and webhook.crt, each with its .key. Both
# certificates are valid for localhost, 127.0.0.1 and every NAME. A CA that is there already is
# kept, so that a caBundle made from it stays right.
set -euo pipefail
case ${1:-} in -h | --help) sed -n '2,8s/^# \{0,1\}//p' "$0" && exit 0 ;; esac
command -v openssl >/dev/null || { echo "this needs openssl; install it" >&2 && exit 2; }

folder=${1:-$(dirname "$0")}
names=DNS:localhost,IP:127.0.0.1
for name in "${@:2}"; do
  if [[ $name =~ ^[0-9.]+$ || $name =~ ^[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*$ ]]; then
    names+=,IP:$name
  elif [[ $name =~ ^[A-Za-z0-9*][A-Za-z0-9.-]*$ ]]; then
    names+=,DNS:$name
  else
    printf '%q is not a host name or an IP address\n' "$name" >&2 && exit 2
  fi
done
mkdir -p "$folder"
cd "$folder"

# macOS's openssl would otherwise spell the curve out, which Go refuses.
new_key() { (umask 077 && openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:named_curve -out "$1"); }
sign() { # name days extensions signer-flags...
  openssl req -new -key "$1.key" -subj "/CN=webhook-guard trial $1" |
    openssl x509 -req -sha256 -days "$2" -set_serial "0x$(openssl rand -hex 15)" \
      -extfile <(printf '%b' "$3") -out "$1.crt" "${@:4}" 2>/dev/null ||
    { echo "openssl could not sign $1.crt" >&2 && exit 2; }
}

if [ ! -e ca.crt ] || [ ! -e ca.key ]; then
  new_key ca.key
  sign ca 3650 'basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign' -signkey ca.key
fi
for server in guard webhook; do
  new_key "$server.key"
  sign "$server" 365 "basicConstraints=CA:FALSE\nextendedKeyUsage=serverAuth,clientAuth\nsubjectAltName=$names" \
    -CA ca.crt -CAkey ca.key
done
echo "wrote ca, guard and webhook (.crt and .key) to $folder, for ${names//,/ }"
