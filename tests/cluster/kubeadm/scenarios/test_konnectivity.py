"""The API server dials kubelets through a Konnectivity agent in a pod on the worker, as on AKS.

It needs KONNECTIVITY_BIN.
"""

from harness import LAB, lacks, needs, prints, sh

KUBERNETES = LAB / "cp/root/etc/kubernetes"
FLAGS = "k -n kube-system get pod kube-apiserver-cp -o 'jsonpath={.spec.containers[0].command}'"
EGRESS = """
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection: {proxyProtocol: GRPC, transport: {uds: {udsName: /etc/kubernetes/pki/konnectivity.sock}}}
"""
AGENT = """
apiVersion: v1
kind: Pod
metadata: {name: konnectivity-agent, labels: {app: konnectivity-agent}}
spec:
  nodeName: cloud
  containers:
    - name: agent
      image: lab.invalid/konnectivity-agent:1
      args: [--proxy-server-host=10.77.0.2, --ca-cert=/pki/server-ca.crt, --agent-cert=/pki/konnectivity.crt, --agent-key=/pki/konnectivity.key]
      volumeMounts: [{name: pki, mountPath: /pki}]
  volumes: [{name: pki, secret: {secretName: konnectivity}}]
"""


@needs("KONNECTIVITY_BIN")
def test_the_relay_is_needed_only_beside_the_agent(not_installed, undo):
    manifest = KUBERNETES / "manifests/kube-apiserver.yaml"
    undo(f"""cp $LAB/kube-apiserver.yaml {manifest}; await 180 eval "{FLAGS} | grep -v egress-selector"
      k -n kube-system delete secret konnectivity""")
    # The API server's pod mounts the pki folder already.
    (KUBERNETES / "pki/egress.yaml").write_text(EGRESS)
    sh(f"""cp {manifest} $LAB/kube-apiserver.yaml; leaf konnectivity server-ca /CN=konnectivity serverAuth,clientAuth IP:10.77.0.2
      start cp konnectivity $KONNECTIVITY_BIN/server --mode=grpc --uds-name=/etc/kubernetes/pki/konnectivity.sock --delete-existing-uds-file \
        --server-port=0 --cluster-cert=$PKI/konnectivity.crt --cluster-key=$PKI/konnectivity.key --cluster-ca-cert=$PKI/server-ca.crt
      image agent lab.invalid/konnectivity-agent:1 '["agent"]' none $KONNECTIVITY_BIN/agent; import cloud agent
      k -n kube-system create secret generic konnectivity --from-file=$PKI/{{konnectivity.crt,konnectivity.key,server-ca.crt}}
      k -n kube-system create -f - <<<'{AGENT}'""")
    flag = "    - --egress-selector-config-file=/etc/kubernetes/pki/egress.yaml\n"
    manifest.write_text(manifest.read_text().replace("- kube-apiserver\n", f"- kube-apiserver\n{flag}"))
    prints("egress-selector", FLAGS, wait=180)

    sh("await 60 k get --raw /api/v1/nodes/cloud/proxy/healthz; chart install --set-json 'relay.tolerations=[]'")
    prints("edgegate", "on cloud nft list ruleset")
    lacks("edgegate|EDGEGATE|TUNNEL-PORT", "on cp sh -c 'nft list ruleset; iptables-legacy-save'")
    prints("hello from edge-a", "k logs web", wait=30)
    sh("protocol websocket exec_works; protocol spdy exec_works")
    prints('"claimedSource":"10.80.3.', "cloud logs deployment/edgegate -c edgegate")
    prints("CN=system:node:edge-a,O", "certificate_at cloud 192.168.1.100:10350")
    prints("ok +rules .* on cloud, where a Konnectivity agent", "doctor", wait=60)
