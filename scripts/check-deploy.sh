#!/usr/bin/env bash
# check-deploy.sh [DIR]: lints deploy/, tests its alerts, and has a real Kubernetes API server judge its manifests.
# That server has no node, so no pod runs. The tools are installed in DIR. It needs micromamba, npm and promtool.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
tools=$(readlink -m "${1:-$root/.venv-deploy}")
export PATH=$tools/bin:$tools/node_modules/.bin:$PATH
cd "$root"

if [ "${2:-}" != installed ]; then
    [ -d "$tools/conda-meta" ] && verb=install || verb=create
    micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge \
        etcd kubernetes-client kubernetes-server shellcheck
    npm install --silent --prefix "$tools" dockerfile-utils
    exec scripts/loopback-only.sh scripts/check-deploy.sh "$tools" installed
fi

shellcheck deploy/entrypoint.sh
dockerfile-utils lint deploy/Dockerfile
promtool test rules tests/deploy/alerts.yaml

work=$(mktemp --directory)
trap '{ jobs -p | xargs --no-run-if-empty kill -KILL; wait; } 2>/dev/null; rm -rf "$work"' EXIT
openssl genrsa -out "$work/key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,checker,1,system:masters" > "$work/tokens"
etcd --data-dir "$work/etcd" --listen-client-urls http://127.0.0.1:23790 --advertise-client-urls http://127.0.0.1:23790 \
    --listen-peer-urls http://127.0.0.1:23800 > "$work/etcd.log" 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:23790 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
    --secure-port 16443 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --cert-dir "$work" \
    --token-auth-file "$work/tokens" --service-account-issuer check --service-account-key-file "$work/key" \
    --service-account-signing-key-file "$work/key" --disable-admission-plugins ServiceAccount > "$work/log" 2>&1 &
ask() {
    kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server https://127.0.0.1:16443 --token "$token" \
        --certificate-authority "$work/apiserver.crt" "$@"
}
until ask get namespace default > /dev/null 2>&1; do
    [ $SECONDS -lt 120 ] || { tail "$work/log" >&2; exit 1; }
    sleep 1
done
ask label namespace default pod-security.kubernetes.io/warn=baseline
ask apply --validate=strict --warnings-as-errors --kustomize deploy/kubernetes

# The API server checks some fields only in a pod, so this makes the pod that the StatefulSet would make.
pod='{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "npu-tts-0"}, "spec": %s}'
claim='{"name": "cache", "persistentVolumeClaim": {"claimName": "cache-npu-tts-0"}}'
# shellcheck disable=SC2059
printf "$pod" "$(ask get statefulset npu-tts --output 'jsonpath={.spec.template.spec}')" \
    | ask patch --local --filename - --output json --type json \
        --patch "[{\"op\": \"add\", \"path\": \"/spec/volumes/-\", \"value\": $claim}]" \
    | ask create --validate=strict --warnings-as-errors --filename -
