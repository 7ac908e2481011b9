"""What an older Kubernetes judges differently: the signer, EndpointSlices and the manifests.

Run it with K8S_BIN set to the absolute path of target/tools-oldest/bin, which has Kubernetes 1.22.
"""

from harness import lacks, prints, sh


def test_install_upgrade_and_uninstall(not_installed, logs_stay_up):
    sh("chart install; await 30 exec_works")
    prints("CN=system:node:edge-a,O", "certificate_at cp 192.168.1.100:10350")
    prints("ok +edged", "h test edgegate --logs")
    logs_stay_up(5, "chart upgrade --set image.tag=2")
    sh("k apply --dry-run=server -f $REPO/deploy/rbac.yaml")
    prints("edgegate", "rules")
    sh("uninstall")
    lacks("edgegate|EDGEGATE", "rules")
