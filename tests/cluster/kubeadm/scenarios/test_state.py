"""Certificates that follow the gateway, a pod that needs nothing of its host, and a stolen token."""

import json

from harness import LAB, command_in, fails_with, lacks, prints, sh, steady_load, unchanged, works

SHOWN = "on cp openssl s_client -connect 192.168.1.100:10350 2>/dev/null | openssl x509 -noout -serial"
ISSUED = """metric 'issuances_total{result="ok"}'"""
THIEF = "--as system:serviceaccount:kubeedge:edgegate"


def test_a_moved_pod_a_new_replica_and_a_failover_have_nothing_signed_again(installed):
    prints("v1", "stored", wait=10)
    with unchanged(f"{SHOWN}; stored"):
        with steady_load() as failures:
            sh(r"chart upgrade --set 'nodeSelector.kubernetes\.io/hostname=cp'")
            prints("^cp ", "process_of app.kubernetes.io/component=gateway")
            sh("chart upgrade --reset-values --set replicas=2")
        assert failures == []
        holder = json.loads(sh(r"k get node edge-a -o 'jsonpath={.metadata.annotations.edgegate/holder}'"))["address"]
        # The lab's kubelet can panic if a pod is deleted by force while it still works on its start.
        sh(f"sleep 5; cloud delete pods --field-selector status.podIP={holder} --grace-period 0 --force")
        works("exec_works; settled", 60)


def test_only_the_relay_needs_more_than_the_restricted_level(installed, undo):
    undo("k delete namespace restricted --wait=false")
    sh("k create namespace restricted; k label namespace restricted pod-security.kubernetes.io/enforce=restricted")

    def try_pod_of(workload):
        pod = """'{apiVersion: "v1", kind: "Pod", metadata: {name: "a"}, spec: (.spec.template.spec | del(.serviceAccount, .serviceAccountName))}'"""
        return f"cloud get {workload} -o json | jq {pod} | k -n restricted create --dry-run=server -f -"

    works(try_pod_of("deployment/edgegate"), 10)
    sh(try_pod_of("deployment/edgegate-csr-approver"))
    fails_with("violates PodSecurity", try_pod_of("daemonset/edgegate-host-relay"))


def test_a_stolen_token_gets_no_certificate_for_the_api_server_or_a_cloud_node(installed, undo):
    def patch(node, change):
        sh(f"k {THIEF} patch node {node} --subresource status --type merge -p '{json.dumps(change)}'")

    def give(node, address):
        patch(node, {"status": {"addresses": [{"type": "InternalIP", "address": address}]}})

    def verdict(node, address):
        name = f"{node}-{address}"
        sh(f"certificate_request {name} {node} {address} | k {THIEF} create --validate=false -f -")
        return f"k get csr {name} -o 'jsonpath=[{{.status.conditions[*].type}}] {{.status.conditions[*].message}}'"

    undo("k delete csr -l lab")
    # kubectl reads what it patches.
    sh("bind edgegate get nodes/status")
    fails_with(r"\bno$", f"k auth can-i patch certificatesigningrequests --subresource approval {THIEF}")
    # No kubelet puts this Node's address back, so the thief wins every race.
    sh("""bare_node worker '{}' 10.77.0.9; bare_edge accomplice 192.168.9.9
      k patch node worker --subresource status --type merge -p '{"status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}}'""")
    prints("10.77.0.9", "cloud get configmap edgegate-cloud-nodes -o yaml", wait=10)
    prints(r"^\[Approved", verdict("accomplice", "192.168.9.9"), wait=10)

    patch("worker", {"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}})
    give("worker", "192.168.9.10")
    give("accomplice", "10.77.0.9")
    sh("cloud rollout restart deployment/edgegate-csr-approver; settled")
    prints(r"^\[Denied\] .*has been a cloud node", verdict("worker", "192.168.9.10"), wait=20)
    prints(r"^\[Denied\] .*has been a cloud node", verdict("accomplice", "10.77.0.9"), wait=10)
    # Only the API server's own certificate tells of its load balancer.
    give("accomplice", "10.77.0.100")
    prints(r"^\[Denied\] .*the API server", verdict("accomplice", "10.77.0.100"), wait=10)


def test_a_state_folder_is_carried_into_the_secrets(not_installed, undo):
    folder = "/var/lib/edgegate/chart"
    space = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = {**space, "capacity": {"storage": "1Gi"}, "hostPath": {"path": folder}}
    claim = {**space, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": "state"}
    undo(f"cloud delete pvc/state pv/state --wait=false; rm -rf $LAB/cloud/root{folder}")
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "state"}, "spec": spec}
        sh(f"cloud create -f - <<<'{json.dumps(manifest)}'")
    # With a claim the gateway fills a state folder, as 0.1.0 and a gateway on a host do.
    on_its_node = r"--set 'nodeSelector.kubernetes\.io/hostname=cloud'"
    sh(f"""install -d -o 65532 -g 65532 $LAB/cloud/root{folder}
      chart install {on_its_node} --set state.existingClaim=state; await 60 reachable""")
    (LAB / "import.yaml").write_text(command_in("operations.md", "mountPath: /var/lib/edgegate"))
    with unchanged(SHOWN):
        sh(f"chart upgrade --reset-values {on_its_node} -f $LAB/import.yaml; await 60 reachable")
        prints("v1", "stored", wait=20)
        prints("^0$", "metric certificates_unstored", wait=20)
        sh("chart upgrade --reset-values; await 60 reachable")
        lacks("hostPath", "cloud get deployment edgegate -o yaml")
        prints("^0$", ISSUED)
