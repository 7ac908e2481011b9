"""The chart without Helm's help: as rendered files, and with mistakes in its values."""

from harness import fails_with, lacks, prints, sh, unchanged, works

UPGRADE = "h upgrade edgegate $CHART --reuse-values"


def test_mistakes_in_the_values(installed):
    fails_with("limts", f"{UPGRADE} --set settings.limts.drain=3s")
    fails_with(">=1.22", 'h template $CHART "${IMAGE_VALUES[@]}" --kube-version 1.21.14')
    host, process = sh("process_of app.kubernetes.io/component=gateway").split()
    sh(f"{UPGRADE} --set settings.log.level=loud")
    fails_with("BROKEN +settings .*loud.* is not one of", "doctor")
    lacks("casecret|missing-rights", "doctor || true")
    # The old gateway serves on, even after a crash.
    sh(f"on {host} sh -c 'kill -KILL {process}'")
    works("exec_works", 60)


def test_the_rendered_files_are_a_full_install(not_installed, undo):
    files = "-f $LAB/rendered.yaml"
    # Flux appends a digest to a chart's version.
    sh(f"""h package $CHART --version 1.2.3+{"abc" * 30} --destination $LAB/package
      ! has_shared_identity || IMAGE_VALUES+=(--set settings.tunnel.allowSharedIdentity=true)
      KUBECONFIG=/nowhere h template edgegate $LAB/package/*.tgz "${{IMAGE_VALUES[@]}}" >$LAB/rendered.yaml""")
    undo(f"k delete --ignore-not-found {files}")
    with unchanged("cloudcore_state"):
        sh(f"k apply {files}; settled")
        works("exec_works", 30)
        prints("Succeeded|Failed", "cloud get pod edgegate-doctor -o 'jsonpath={.status.phase}'", wait=60)
        prints("v1", "stored", wait=10)
        prints("^1$", "cloud get job edgegate-clean-up -o 'jsonpath={.status.succeeded}'", wait=60)
        with unchanged(
            f"stored; k get {files} -o json | jq -c '.items[] | [.kind, .metadata.name, .metadata.generation // .metadata.resourceVersion]'"
        ):
            sh(f"k apply {files}")
        may = "k auth can-i --as system:serviceaccount:kubeedge:edgegate-test -n kubeedge"
        prints(r"\byes$", f"{may} list nodes")
        for right in ("get secrets/casecret", "create pods --subresource exec", "get nodes --subresource proxy"):
            fails_with(r"\bno$", f"{may} {right}")

        prints("edgegate.*secret/edgegate-certificates.*deployment.apps/edgegate", "rules; objects")
        tunnels = sh("tunnels_at_cloud_stream")
        fails_with("still installed", "on cp edgegate clean-up")
        prints("edgegate/holder", "k get nodes -o yaml")
        sh(f"k delete --wait=false {files}")
        works(f"has_more_tunnels_than {tunnels}", 15)
        lacks("edgegate|EDGEGATE", "gone; rules; objects", wait=30)
        lacks("edgegate/|EdgeTunnel", "on cp edgegate clean-up; k get nodes -o yaml")


def test_an_install_without_hooks_and_before_any_edge(not_installed):
    sh("stop edge-a edge KILL; chart install --no-hooks; start_edge edge-a")
    works("exec_works", 60)
