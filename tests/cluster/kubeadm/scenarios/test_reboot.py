"""A reboot of cloudcore's host, which loses the rules: how long cloudStream can be reached before they are back."""

from harness import LAB, prints, sh, works

WHO = "who_answers 10.77.0.3:10004 on outsider"


def test_cloud_stream_is_closed_again_after_a_reboot(not_installed):
    prints("cloudStream", f"host outsider 50; {WHO}", wait=30)
    sh("chart install; await 60 reachable")
    asking = 'source $0/tests/cluster/lib/probes.sh; while :; do echo "$(date +%s.%3N) $(who_answers 10.77.0.3:10004 env)"; sleep 0.05; done'
    sh(f"start outsider asking bash -c '{asking}' $REPO")
    sh(
        "remove_host cloud; cloud_host cloud 3; connect_host cloud 3 2; enforce_policies cloud; kubelet_when_ready cloud"
    )
    works("reachable", 180)
    sh("has_control_link; stop outsider asking")
    answers = [line.split() for line in (LAB / "outsider/asking.log").read_text().splitlines()]
    assert {"gateway", "nobody"} <= {answer[-1] for answer in answers}
    times = [float(answer[0]) for answer in answers if answer[-1] == "cloudStream"] or [0]
    print("seconds that cloudStream was open:", times[-1] - times[0])
    assert times[-1] - times[0] <= 30
    prints("gateway", WHO)
