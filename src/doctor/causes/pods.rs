//! Judging a workload by its pods, and naming the chart's value that mends what Kubernetes objects to.

use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::Finding;
use crate::doctor::pod_health::{Health, PodHealth};

/// One of the chart's workloads.
pub(super) struct Workload {
    component: &'static str,
    down: &'static str,
    restarts: &'static str,
    /// What its values for scheduling begin with.
    placement: &'static str,
    resources: &'static str,
}

impl Workload {
    pub(super) const GATEWAY: Self = Self {
        component: "gateway",
        down: "gateway-down",
        restarts: "gateway-restarts",
        placement: "",
        resources: "resources",
    };
    pub(super) const RELAY: Self = Self {
        component: "relay",
        down: "relay-down",
        restarts: "relay-restarts",
        placement: "relay.",
        resources: "relay.resources",
    };
    pub(super) const APPROVER: Self = Self {
        component: "approver",
        down: "approver-down",
        restarts: "approver-restarts",
        placement: "",
        resources: "approver.resources",
    };
    pub(super) const TAKEOVER: Self = Self {
        component: "takeover",
        down: "takeover-down",
        restarts: "takeover-down",
        placement: "",
        resources: "takeover.resources",
    };

    pub(super) fn judge(&self, facts: &ClusterFacts, pods: &[PodHealth]) -> Finding {
        let fix = |why: &str| self.fix(&facts.workloads.namespace, why);
        match facts.workloads.refusals.get(self.component) {
            Some(why) => Finding::broken(self.down, format!("Kubernetes refuses to create its pod: {why}"), fix(why))
                .broken_only_if(!pods.iter().any(|pod| pod.health.is_serving())),
            None => worst_pod(pods, self.down, self.restarts, fix),
        }
    }

    /// Kubernetes gives its reasons only as text.
    fn fix(&self, namespace: &str, why: &str) -> String {
        let Self { component, placement, resources, .. } = self;
        let says = |words: &[&str]| words.iter().any(|word| why.contains(word));
        match () {
            () if says(&["violates PodSecurity"]) => format!(
                "The relay needs the host's network, as cloudcore does: kubectl label namespace {namespace} \
                 pod-security.kubernetes.io/enforce=privileged --overwrite"
            ),
            () if says(&["insufficient quota to match these scopes", "no PriorityClass"]) => {
                format!(
                    "Allow that priority class in the namespace, or set the chart's {placement}priorityClassName to \"\"."
                )
            }
            () if says(&["exceeded quota"]) => format!("Raise that ResourceQuota, or lower the chart's {resources}."),
            () if says(&["failed quota", "usage per Container", "usage per Pod", "limit to request ratio"]) => {
                "Set what it asks for in the chart's resources, relay.resources, approver.resources, \
                 takeover.resources and doctor.resources, as in --set resources.limits.cpu=1."
                    .into()
            }
            () if says(&["Insufficient cpu", "Insufficient memory", "Too many pods"]) => {
                format!("Make room on a cloud node, or lower the chart's {resources}.")
            }
            () if says(&["taint"]) => format!("Add the cloud nodes' taint to the chart's {placement}tolerations."),
            () if says(&["node affinity/selector"]) => format!("Change the chart's {placement}nodeSelector."),
            () if says(&["ErrImage", "ImagePullBackOff", "InvalidImageName"]) => {
                "Set the chart's image.repository and image.tag to an image that cloud nodes can pull, and \
                 imagePullSecrets if that needs a login."
                    .into()
            }
            () if says(&["\"casecret\" not found"]) => {
                "Start cloudcore, which makes that Secret in the namespace kubeedge. Install the chart there, with \
                 cloudcoreNamespace if cloudcore runs elsewhere."
                    .into()
            }
            () => describe(namespace, &format!("pods -l app.kubernetes.io/component={component}")),
        }
    }
}

pub(super) fn describe(namespace: &str, what: &str) -> String {
    format!("See `kubectl -n {namespace} describe {what}`, and the pods' logs.")
}

/// Judges a workload by its worst pod: broken with no pod that runs, and a warning while only some are down.
pub(super) fn worst_pod(
    pods: &[PodHealth],
    down: &'static str,
    restarts: &'static str,
    fix: impl Fn(&str) -> String,
) -> Finding {
    let none_runs = !pods.iter().any(|pod| pod.health.is_serving());
    let worst = pods.iter().max_by_key(|pod| (!pod.health.is_serving(), pod.health != Health::Running));
    match worst.map(|worst| (&worst.pod, &worst.health)) {
        None => Finding::broken(down, "there is no pod", fix("")),
        Some((pod, Health::Down(why) | Health::Unready(why))) => {
            Finding::broken(down, format!("{pod} {why}"), fix(why)).broken_only_if(none_runs)
        }
        Some((pod, Health::Recovered(why))) => Finding::warning(restarts, format!("{pod} {why}"), fix(why)),
        Some((_, Health::Running)) => {
            let nodes: Vec<_> = pods.iter().filter_map(|pod| pod.node.as_deref()).collect();
            Finding::ok(format!("running on {}", nodes.join(", ")))
        }
    }
}
