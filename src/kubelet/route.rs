//! The kubelet API as a closed set of routes.
//!
//! edged checks nothing, so it must not read a path differently from us. The path is parsed once into a route,
//! that route is authorized, and the path for the edge is built from it.
//!
//! # Adding a route
//!
//! The gateway only forwards, so edged must serve the path. The simulated edge answers almost any path, so only the
//! comparison with a real kubelet shows that it does.
//!
//! 1. For a fixed path, add a row to `NODE_PAGES`. Its `NodePage` gives the metric label and the subresources of
//!    `nodes`, of which a right to any one is enough. For a path with parameters, add a variant of `Route` or
//!    `PodAction`, and the compiler lists the matches that need it.
//! 2. If a setting turns the route on, add a field to `OptionalRoutes`, which `src/kubelet/gateway.rs` and
//!    `fuzz/fuzz_targets/route.rs` fill. A header passes only if `src/exchange/headers.rs` lists it.
//! 3. Add a test to `tests/gateway/streams.rs`, and any answer that it needs to `tests/support/kubelet/mod.rs`.
//! 4. Add the path to the comparison in `tests/clients/go/request_probes_test.go`. A new subresource also goes into
//!    `SUBRESOURCES` in `tests/cluster/kubeadm/scenarios/test_kubelet.py`.
//! 5. Add the path to the table in `docs/kubelet.md`.

use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;

use crate::auth::{Access, Target};
use crate::config::AccessKind;
use crate::https::Cause;
use crate::telemetry::Asked;

/// The paths that edged serves about the node as a whole.
const NODE_PAGES: [(&str, NodePage); 13] = [
    ("/metrics", NodePage::Metrics),
    ("/metrics/cadvisor", NodePage::Metrics),
    ("/metrics/probes", NodePage::Metrics),
    ("/metrics/resource", NodePage::Metrics),
    ("/metrics/slis", NodePage::Metrics),
    ("/stats/summary", NodePage::Stats),
    ("/healthz", NodePage::Health),
    ("/healthz/log", NodePage::Health),
    ("/healthz/ping", NodePage::Health),
    ("/healthz/syncloop", NodePage::Health),
    ("/pods", NodePage::Pods),
    ("/runningpods/", NodePage::Pods),
    ("/configz", NodePage::Config),
];

/// A request that the kubelet port serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Pod(PodAction, PodTarget),
    /// With the path that edged serves it under.
    Node(NodePage, &'static str),
    /// A decoded path below `/logs/`.
    NodeLogs(String),
    /// One request to a port of the node or of a pod. The path is that port's own, and stays encoded.
    Reach(Target, String),
    /// A relay asks for an upgrade, and then carries a caller's connection to that port.
    Relayed(Target),
    /// An operator ends the node's stream that has this id.
    EndStream(String),
}

/// What a page about the node as a whole shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodePage {
    Metrics,
    Stats,
    Health,
    Pods,
    Config,
}

impl NodePage {
    fn label(self) -> &'static str {
        match self {
            Self::Metrics => "metrics",
            Self::Stats => "stats",
            Self::Health => "healthz",
            Self::Pods => "pods",
            Self::Config => "configz",
        }
    }

    fn subresources(self) -> &'static [&'static str] {
        match self {
            Self::Metrics => &["metrics"],
            Self::Stats => &["stats"],
            Self::Health => &["healthz", "proxy"],
            Self::Pods => &["pods", "proxy"],
            Self::Config => &["configz", "proxy"],
        }
    }
}

/// What a request does with a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodAction {
    Logs,
    Exec,
    Attach,
    PortForward,
}

impl PodAction {
    fn segment(self) -> &'static str {
        match self {
            Self::Logs => "containerLogs",
            Self::Exec => "exec",
            Self::Attach => "attach",
            Self::PortForward => "portForward",
        }
    }
}

/// The pod, and perhaps the container, that a path names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodTarget {
    pub namespace: String,
    pub name: String,
    uid: Option<String>,
    pub container: Option<String>,
}

/// The routes that the settings turn on.
#[derive(Clone, Copy, Debug, Default)]
pub struct OptionalRoutes {
    pub logs: bool,
    pub configz: bool,
}

/// Why a request is no route.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    #[error("there is no such route")]
    Unknown,
    #[error("this route does not take that method")]
    Method,
    #[error("/run, /checkpoint and /debug are never served")]
    Banned,
    #[error("this route is off; set {0} to serve it")]
    Disabled(&'static str),
    #[error("this route needs an upgrade to SPDY/3.1 or WebSocket")]
    NeedsUpgrade,
}

impl Cause for RouteError {
    fn status(&self) -> StatusCode {
        match self {
            Self::Unknown => StatusCode::NOT_FOUND,
            Self::Method => StatusCode::METHOD_NOT_ALLOWED,
            Self::Banned | Self::Disabled(_) => StatusCode::FORBIDDEN,
            Self::NeedsUpgrade => StatusCode::BAD_REQUEST,
        }
    }
}

impl Route {
    /// Reads the route from a request's method and path.
    pub fn parse(method: &Method, path: &str, optional: OptionalRoutes) -> Result<Self, RouteError> {
        let segments: Vec<_> = path.strip_prefix('/').ok_or(RouteError::Unknown)?.split('/').collect();
        let route = match segments[..] {
            ["run" | "checkpoint" | "debug", ..] => return Err(RouteError::Banned),
            ["logs", ..] if !optional.logs => return Err(RouteError::Disabled("edge.enableLogs")),
            ["configz", ..] if !optional.configz => return Err(RouteError::Disabled("edge.enableConfigz")),
            ["logs", ref below @ ..] => node_logs(below),
            ["containerLogs", ref rest @ ..] => pod(PodAction::Logs, rest),
            ["exec", ref rest @ ..] => pod(PodAction::Exec, rest),
            ["attach", ref rest @ ..] => pod(PodAction::Attach, rest),
            ["portForward", ref rest @ ..] => pod(PodAction::PortForward, rest),
            ["reach", ref rest @ ..] => {
                target(rest).map(|(target, below)| Self::Reach(target, format!("/{}", below.join("/"))))
            }
            ["relay", ref rest @ ..] => {
                target(rest).filter(|(_, below)| below.is_empty()).map(|(target, _)| Self::Relayed(target))
            }
            ["streams", id] if is_object_name(id) => Some(Self::EndStream(id.into())),
            _ => node_page(path),
        };
        let route = route.ok_or(RouteError::Unknown)?;
        let methods: &[Method] = match route {
            Self::EndStream(_) => &[Method::DELETE],
            _ if route.upgrades() => &[Method::GET, Method::POST],
            _ => &[Method::GET, Method::HEAD],
        };
        if methods.contains(method) { Ok(route) } else { Err(RouteError::Method) }
    }

    /// Says whether the route switches protocols.
    pub fn upgrades(&self) -> bool {
        matches!(self, Self::Pod(PodAction::Exec | PodAction::Attach | PodAction::PortForward, _) | Self::Relayed(_))
    }

    /// Returns what the route is for on its node.
    pub fn target(&self) -> Target {
        match self {
            Self::Reach(target, _) | Self::Relayed(target) => target.clone(),
            Self::Pod(..) | Self::Node(..) | Self::NodeLogs(_) | Self::EndStream(_) => Target::Kubelet,
        }
    }

    /// Returns the right that the route needs. A WebSocket exec is a GET, yet it runs a command, so the verb follows
    /// the route.
    pub fn access(&self) -> Access {
        let subresources: &[&str] = match self {
            Self::Pod(..) => &["proxy"],
            Self::Node(page, _) => page.subresources(),
            Self::NodeLogs(_) => &["log"],
            Self::Reach(..) => &["reach", "proxy"],
            Self::Relayed(_) => &["reach"],
            Self::EndStream(_) => return Access { verb: "delete", subresources: &["streams", "proxy"] },
        };
        Access { verb: if self.upgrades() { "create" } else { "get" }, subresources }
    }

    /// Returns the kind of access that a rule must allow. Health checks and ending a stream need none.
    pub(super) fn kind(&self) -> Option<AccessKind> {
        Some(match self {
            Self::Pod(PodAction::Logs, _) => AccessKind::Logs,
            Self::Pod(PodAction::Exec, _) => AccessKind::Exec,
            Self::Pod(PodAction::Attach, _) => AccessKind::Attach,
            Self::Pod(PodAction::PortForward, _) => AccessKind::PortForward,
            Self::Node(NodePage::Health, _) | Self::EndStream(_) => return None,
            Self::Node(NodePage::Metrics | NodePage::Stats, _) => AccessKind::Metrics,
            Self::Node(NodePage::Config, _) => AccessKind::Configz,
            Self::Node(NodePage::Pods, _) => AccessKind::Pods,
            Self::NodeLogs(_) => AccessKind::NodeLogs,
            Self::Reach(..) | Self::Relayed(_) => AccessKind::Reach,
        })
    }

    /// Returns the route's name in metrics and in the audit log.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Pod(action, _) => action.segment(),
            Self::Node(page, _) => page.label(),
            Self::NodeLogs(_) => "logs",
            Self::Reach(Target::PodPort { .. }, _) => "reachPod",
            Self::Reach(..) => "reachPort",
            Self::Relayed(Target::PodPort { .. }) => "relayedPod",
            Self::Relayed(_) => "relayedPort",
            Self::EndStream(_) => "endStream",
        }
    }

    /// Describes the route for the audit log.
    pub(super) fn asked(&self) -> Asked {
        let asked = Asked { is_anonymous: matches!(self, Self::Relayed(_)), ..Asked::route(self.label()) };
        let of_pod = |namespace, pod| Asked { namespace: Some(namespace), pod: Some(pod), ..asked.clone() };
        match (self.clone(), self.target()) {
            (Self::Pod(_, pod), _) => Asked { container: pod.container, ..of_pod(pod.namespace, pod.name) },
            (Self::EndStream(id), _) => Asked { stream: Some(id), ..asked },
            (_, Target::PodPort { namespace, name, port }) => Asked { port: Some(port), ..of_pod(namespace, name) },
            (_, Target::NodePort(port)) => Asked { port: Some(port), ..asked },
            (_, Target::Kubelet) => asked,
        }
    }

    /// Returns the path to ask edged for, or `None` for a route that is not edged's.
    pub fn edge_path(&self) -> Option<String> {
        Some(match self {
            Self::Pod(action, PodTarget { namespace, name, uid, container }) => {
                let rest = [Some(namespace), Some(name), uid.as_ref(), container.as_ref()];
                rest.into_iter().flatten().fold(format!("/{}", action.segment()), |path, segment| path + "/" + segment)
            }
            Self::Node(_, path) => (*path).into(),
            Self::NodeLogs(below) => format!("/logs/{below}"),
            Self::Reach(..) | Self::Relayed(_) | Self::EndStream(_) => return None,
        })
    }
}

/// Also returns the segments behind the port.
fn target<'a>(segments: &'a [&'a str]) -> Option<(Target, &'a [&'a str])> {
    let number = |text: &str| text.parse().ok().filter(|port: &u16| *port != 0 && port.to_string() == text);
    match segments {
        ["ports", port, below @ ..] => Some((Target::NodePort(number(port)?), below)),
        ["pods", namespace, name, port, below @ ..] if is_object_name(namespace) && is_object_name(name) => {
            Some((Target::PodPort { namespace: (*namespace).into(), name: (*name).into(), port: number(port)? }, below))
        }
        _ => None,
    }
}

fn node_page(path: &str) -> Option<Route> {
    fn bare(path: &str) -> &str {
        path.strip_suffix('/').unwrap_or(path)
    }
    let (path, page) = NODE_PAGES.into_iter().find(|(known, _)| bare(known) == bare(path))?;
    Some(Route::Node(page, path))
}

fn pod(action: PodAction, segments: &[&str]) -> Option<Route> {
    if !segments.iter().all(|segment| is_object_name(segment)) {
        return None;
    }
    let [namespace, name, rest @ ..] = segments else { return None };
    let (uid, container) = match (action, rest) {
        (PodAction::PortForward, []) => (None, None),
        (PodAction::PortForward, [uid]) => (Some(uid), None),
        (_, [container]) => (None, Some(container)),
        (PodAction::Exec | PodAction::Attach, [uid, container]) => (Some(uid), Some(container)),
        _ => return None,
    };
    let owned = |segment: &&str| (*segment).to_owned();
    Some(Route::Pod(
        action,
        PodTarget {
            namespace: owned(namespace),
            name: owned(name),
            uid: uid.map(owned),
            container: container.map(owned),
        },
    ))
}

fn is_object_name(segment: &str) -> bool {
    segment.len() <= 253
        && segment.starts_with(|first: char| first.is_ascii_alphanumeric())
        && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.'))
}

fn node_logs(segments: &[&str]) -> Option<Route> {
    let decoded =
        segments.iter().map(|segment| percent_decode_str(segment).decode_utf8().ok()).collect::<Option<Vec<_>>>()?;
    let is_plain =
        |name: &str| !matches!(name, "." | "..") && !name.contains(|c: char| c.is_control() || matches!(c, '/' | '\\'));
    let folders_are_named = decoded.iter().rev().skip(1).all(|name| !name.is_empty());
    (folders_are_named && decoded.iter().all(|name| is_plain(name))).then(|| Route::NodeLogs(decoded.join("/")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ALL: OptionalRoutes = OptionalRoutes { logs: true, configz: true };

    #[test]
    fn paths_map_to_a_kubelets_subresources() {
        for (path, edge_path, verb, subresources) in [
            ("/containerLogs/ns/web.1/main", "/containerLogs/ns/web.1/main", "get", &["proxy"][..]),
            ("/exec/ns/web/uid-1/main", "/exec/ns/web/uid-1/main", "create", &["proxy"]),
            ("/attach/ns/web/main", "/attach/ns/web/main", "create", &["proxy"]),
            ("/portForward/ns/web", "/portForward/ns/web", "create", &["proxy"]),
            ("/metrics/resource", "/metrics/resource", "get", &["metrics"]),
            ("/stats/summary/", "/stats/summary", "get", &["stats"]),
            ("/runningpods", "/runningpods/", "get", &["pods", "proxy"]),
            ("/logs/pods/a%20b/", "/logs/pods/a b/", "get", &["log"]),
        ] {
            let route = Route::parse(&Method::GET, path, ALL).unwrap();
            assert_eq!(
                (route.edge_path().unwrap().as_str(), route.access()),
                (edge_path, Access { verb, subresources })
            );
        }
    }

    #[test]
    fn everything_else_is_refused() {
        let parse = |method, path| Route::parse(&method, path, OptionalRoutes::default()).unwrap_err();
        for path in [
            "/metrics/../pods",
            "/metrics/%2e%2e/pods",
            "/metrics%2f..%2fpods",
            "//pods",
            "/metrics//",
            "/exec/ns/../main",
            "/exec/ns/web",
            "/reach/ports/0/",
            "/reach/ports/+9100/",
            "/reach/ports/65536/",
            "/reach/pods/ns/../80/",
            "/relay/ports/9100/more",
            "/",
            "*",
        ] {
            assert_eq!(parse(Method::GET, path), RouteError::Unknown, "{path}");
        }
        assert_eq!(parse(Method::POST, "/metrics"), RouteError::Method);
        assert_eq!(parse(Method::GET, "/debug/pprof/"), RouteError::Banned);
        assert_eq!(parse(Method::GET, "/logs/"), RouteError::Disabled("edge.enableLogs"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::testing::seeded() })]

        #[test]
        fn no_path_leaves_the_tree_that_was_authorized(path in r"/(logs|metrics|exec|pods)(/(\.\.|\.|%2e%2e|%2f|%5c|%00|a|pods|)){0,5}") {
            if let Ok(route) = Route::parse(&Method::GET, &path, ALL) {
                let edge_path = route.edge_path().unwrap();
                prop_assert_eq!(edge_path.split('/').nth(1), path.split('/').nth(1));
                prop_assert!(!edge_path.contains("//") && edge_path.split('/').all(|segment| !segment.starts_with('.')));
            }
        }
    }
}
