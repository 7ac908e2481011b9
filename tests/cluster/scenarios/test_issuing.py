"""The `csr` issuer against the real signer, the approver, and rotation in the cluster."""

from harness import fails_with, lacks, logged, prints, sh, works

OURS = "k get csr -l app.kubernetes.io/managed-by=edgegate -o name"
ISSUED = """metric 'issuances_total{result="ok"}'"""
FLEET = "certificate_at cp 10.77.0.3:10003"
STORED = "$LAB/cloud/root/var/lib/edgegate/certificates/*.json"


def request(name, account, node, address):
    sh(
        f"certificate_request {name} {node} {address} | k --kubeconfig $LAB/{account}.kubeconfig create --validate=false -f -"
    )


def verdict(name):
    return f"k get csr {name} -o 'jsonpath=[{{.status.conditions[*].type}}] {{.status.conditions[*].message}}'"


def test_certificates_are_asked_for_ahead_and_outlive_a_restart():
    sh("forget_certificates; gateway cloud")
    prints("^600\n600$", f"stat -c %a {STORED}", wait=20)
    prints("^2$", ISSUED, wait=5)
    lacks(".", OURS, wait=5)
    sh("stop cloud gateway KILL; gateway cloud; await 30 reachable")
    prints("^0$", ISSUED)


def test_damaged_files_are_set_aside_and_issued_again():
    sh(f"stop cloud gateway; truncate -s 100 {STORED}; gateway cloud")
    logged("cloud/gateway", "WARN .*is damaged.*set aside")
    works("reachable", 30)


def test_a_new_node_needs_no_step():
    sh("bare_edge newcomer 192.168.7.7")
    prints("192.168.7.7", FLEET, wait=2)
    prints("CN=system:node:newcomer", f"{FLEET} -servername newcomer", wait=2)
    sh("edge edge-j 13 192.168.8.8")
    logged("cloud/gateway", "tunnel connected node=edge-j")
    works("k get --raw /api/v1/nodes/edge-j/proxy/healthz --request-timeout 1s", 2)


def test_with_no_signer_the_last_certificate_serves_until_it_returns():
    sh("controllers none; bare_edge unsigned 192.168.7.8")
    logged("cloud/gateway", "no signer for kubernetes.io/kubelet-serving.*cluster-signing")
    works("reachable", 5)
    assert len(sh(OURS).splitlines()) == 1
    sh("controllers")
    prints("192.168.7.8", FLEET, wait=30)


def test_with_no_signer_a_caller_that_verifies_nothing_is_served_and_soon_waits_no_more():
    sh("controllers none; forget_certificates; gateway cloud; relay")
    works("k logs web --insecure-skip-tls-verify-backend | grep hello", 30)
    fails_with("valid for 0.0.0.1", "k exec web -- true")
    sh("host scraper 50; bare_node scraper '{}' 10.77.0.50")
    scrape = "kubelet scraper https://edge-a/healthz -k --connect-to ::10.77.0.3:10003"
    prints("^ok status 200", scrape)
    prints("^ok status 200", f"{scrape} --max-time 1.5")
    fails_with("pending-csr.*Start kube-controller-manager", "on cp edgegate doctor edge-a")
    sh("controllers")
    works("exec_works", 40)


def test_the_separate_approver(undo):
    undo("k apply -f $REPO/deploy/rbac.yaml; k delete csr --all")
    sh("k delete clusterrolebinding edgegate-approve; bare_edge unapproved 192.168.7.9")
    logged("cloud/gateway", "cannot approve it: .*forbidden.*deploy/rbac.yaml")
    sh(f"k certificate deny $({OURS})")
    logged("cloud/gateway", "it was denied.*another approver.*trying again")
    sh("gateway cloud 'issuer: {kind: csr, approve: external}'")
    logged("cloud/gateway", "nobody has approved it.*edgegate approve")

    request("foreign", "admin", "edge-a", "192.168.1.100")
    request("early", "cloudcore", "later", "192.168.7.10")
    request("stolen", "cloudcore", "edge-a", "10.77.0.2")
    sh("start_approver")
    prints("192.168.7.9", FLEET, wait=20)
    prints(r"^\[Denied\] .*belongs to the API server", verdict("stolen"), wait=10)
    prints(r"^\[\]", verdict("foreign"))
    prints(r"^\[\]", verdict("early"))
    sh("bare_edge later 192.168.7.10")
    prints(r"^\[Approved", verdict("early"), wait=10)


def test_an_open_stream_outlives_a_new_signing_ca_and_a_new_client_ca(undo):
    undo("cat $PKI/client-ca.original >$PKI/client-ca.crt; on cp rm -f /run/rotated")
    sh("""cp $PKI/client-ca.crt $PKI/client-ca.original
      start cp shell sh -c 'until [ -e /run/rotated ]; do sleep 0.2; done | cat - /etc/hosts | kubectl exec -i web -- cat'""")
    prints("^1$", "metric streams", wait=10)
    sh("ca second-ca; cat $PKI/{second,server}-ca.crt >$PKI/roots.crt; ROOT_CA=$PKI/roots.crt controllers second-ca")
    prints("END.*END", "k -n kubeedge get configmap kube-root-ca.crt -o yaml", wait=30)
    issuer = (
        "on cp openssl s_client -connect 10.77.0.3:10003 -servername edge-a 2>/dev/null | openssl x509 -noout -issuer"
    )
    prints("second-ca", issuer, wait=10)

    sh("leaf second-admin second-ca /O=system:masters/CN=admin clientAuth")
    call = (
        "anonymous cp https://192.168.1.100:10351/healthz -k --cert $PKI/second-admin.crt --key $PKI/second-admin.key"
    )
    prints("no trusted CA.*status 401", call)
    sh("cat $PKI/second-ca.crt >>$PKI/client-ca.crt")
    published = "k -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.client-ca-file}'"
    prints("END.*END", published, wait=90)
    prints("^ok", call, wait=10)
    sh("on cp touch /run/rotated")
    logged("cp/shell", "10.77.0.2 cp")


def test_a_tunnel_ends_with_its_ca_and_not_with_a_broken_one(undo):
    def set_ca(encoded):
        return f"""k -n kubeedge patch secret casecret -p '{{"data": {{"cadata": "{encoded}"}}}}'"""

    undo(set_ca(sh("k -n kubeedge get secret casecret -o 'jsonpath={.data.cadata}'")))
    sh(set_ca(sh("echo broken | base64")))
    logged("cloud/gateway", "casecret: .*stays in force")
    sh("exec_works")
    sh(set_ca(sh("ca second-edge-ca; openssl x509 -in $PKI/second-edge-ca.crt -outform der | base64 -w0")))
    logged("cloud/gateway", "tunnel lost: the CA .* no longer trusted")
    logged("cloud/gateway", "untrusted peer.*CN=system:node:edge-a.*no trusted CA signed it.*join it again")
