//! The request that edged gets, built from the authorized route.

use std::net::Ipv4Addr;
use std::sync::Arc;

use http::Method;
use http::header::UPGRADE;
use http::request::Parts;

use super::follow::Following;
use super::inflate::accepts_gzip;
use super::route::{NodePage, PodAction, Route, RouteError};
use crate::exchange::{LogText, PortGuard, Retrying, flag, headers_for_edge, query_for_edge, query_of};
use crate::tunnel::{Purpose, RequestKind, Share, Span};
use crate::wire::Protocol;
use crate::wire::tunnel::{EdgePath, EdgeRequest};

pub(super) struct Outbound {
    pub request: EdgeRequest,
    pub upgrade: Option<Protocol>,
    pub action: Option<PodAction>,
    pub purpose: Purpose,
    /// The API server translates kubectl's WebSocket to SPDY, and passes no probe on to kubectl.
    pub hides_its_client: bool,
    /// The caller tries again by itself, if a cut command ends with no error.
    pub resumes_itself: Option<Arc<dyn Retrying>>,
    pub ports: Option<Arc<dyn PortGuard>>,
    /// Whoever asks for the health wants to hear of a silent link, and not to wait for the edge.
    pub checks_the_link: bool,
    /// The gateway asks for gzip where the caller did not.
    pub inflates: bool,
    pub following: Option<Following>,
    /// The format that the caller asked for, if it is a log.
    pub log_text: Option<LogText>,
}

impl Outbound {
    pub(super) fn new(route: &Route, head: &Parts, user: &str, port: u16) -> Result<Self, RouteError> {
        let upgrade = match head.headers.get(UPGRADE) {
            _ if !route.upgrades() => None,
            asked => Some(asked.and_then(Protocol::named).ok_or(RouteError::NeedsUpgrade)?),
        };
        let mut request = EdgeRequest {
            method: match head.method {
                Method::POST => "POST",
                Method::HEAD => "HEAD",
                _ => "GET",
            },
            address: (Ipv4Addr::LOCALHOST, port).into(),
            path: EdgePath::Plain(route.edge_path().ok_or(RouteError::Unknown)?),
            query: query_for_edge(head),
            headers: headers_for_edge(&head.headers, upgrade),
        };
        let inflates = matches!(route, Route::Node(NodePage::Metrics, _))
            && head.method == Method::GET
            && !accepts_gzip(&head.headers);
        if inflates {
            request.headers.insert("Accept-Encoding".into(), vec!["gzip".into()]);
        }
        let action = match route {
            Route::Pod(action, _) => Some(*action),
            _ => None,
        };
        let log_text = (action == Some(PodAction::Logs)).then(|| LogText::asked_for(&request.query));
        // An upgrade that is only passed through has this header.
        let hides_its_client = upgrade == Some(Protocol::Spdy) && !head.headers.contains_key("x-forwarded-for");
        Ok(Self {
            request,
            upgrade,
            action,
            purpose: purpose(route, user, query_of(head)),
            hides_its_client,
            resumes_itself: None,
            ports: None,
            checks_the_link: matches!(route, Route::Node(NodePage::Health, _)),
            inflates,
            following: None,
            log_text,
        })
    }

    /// Prepares a followed log for being resumed. Any other request stays as it is.
    pub(super) fn outlive_the_tunnel(&mut self, route: &Route) {
        if let Route::Pod(PodAction::Logs, pod) = route {
            self.following = Following::arrange(&mut self.request, &pod.namespace, &pod.name);
        }
    }
}

fn purpose(route: &Route, user: &str, query: &str) -> Purpose {
    let share = |kind, namespace| Share { kind, caller: user.into(), namespace };
    let Route::Pod(action, pod) = route else {
        return Purpose { share: share(RequestKind::Node, None), span: Span::Finite };
    };
    let (kind, span) = match action {
        PodAction::Logs if flag(query, "follow") => (RequestKind::Logs, Span::Endless),
        PodAction::Logs => (RequestKind::Logs, Span::Finite),
        PodAction::Exec | PodAction::Attach => (RequestKind::Interactive, Span::Finite),
        PodAction::PortForward => (RequestKind::Interactive, Span::Endless),
    };
    Purpose { share: share(kind, Some(pod.namespace.clone())), span }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::route::OptionalRoutes;

    #[test]
    fn no_credential_reaches_the_edge_and_the_query_stays_a_query() {
        let request = http::Request::get("/exec/ns/web/main?command=é&command=%0d%0a")
            .header("Upgrade", "WebSocket")
            .header("Authorization", "Bearer secret")
            .header("Cookie", "secret")
            .header("Impersonate-User", "secret")
            .header("Sec-WebSocket-Protocol", "base64url.bearer.authorization.k8s.io.secret, v4.channel.k8s.io");
        let (head, ()) = request.body(()).unwrap().into_parts();
        let route = Route::parse(&head.method, head.uri.path(), OptionalRoutes::default()).unwrap();
        let payload = Outbound::new(&route, &head, "user", 10350).unwrap().request.payload(7);
        let expected = serde_json::json!({
            "MessID": 7,
            "method": "GET",
            "header": { "Connection": ["Upgrade"], "Upgrade": ["websocket"], "Sec-Websocket-Protocol": ["v4.channel.k8s.io"] },
            "url": {
                "Scheme": "http", "Host": "127.0.0.1:10350", "Path": "/exec/ns/web/main", "RawPath": "",
                "RawQuery": "command=%C3%A9&command=%0d%0a",
            },
        });
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&payload).unwrap(), expected);
    }
}
