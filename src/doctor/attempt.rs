//! Having the API server itself try a node.

use std::time::Duration;

use http::Request;
use http::header::{CONNECTION, UPGRADE};
use tokio::time::timeout;

use super::symptom::Symptom;
use crate::kube::Cluster;
use crate::net::read_text;
use crate::telemetry::printable;

pub(crate) struct Attempt {
    /// `None` with no answer in time.
    pub symptom: Option<Symptom>,
    pub answer: String,
}

impl Attempt {
    /// A plain request can use a connection that was opened before the fault. For an upgrade the
    /// API server always dials anew, but it hides a good answer, so both are tried.
    pub(crate) async fn make(cluster: &Cluster, node: &str, patience: Duration) -> Self {
        let (pooled, fresh) = tokio::join!(ask(cluster, node, false, patience), ask(cluster, node, true, patience));
        let cannot_connect = |symptom| (Symptom::Unresolved..=Symptom::ClientRejected).contains(&symptom);
        match fresh.symptom.is_none_or(cannot_connect) && pooled.symptom > Some(Symptom::ClientRejected) {
            true => fresh,
            false => pooled,
        }
    }
}

async fn ask(cluster: &Cluster, node: &str, upgrade: bool, patience: Duration) -> Attempt {
    let asking = async {
        let mut request = Request::get(format!("/api/v1/nodes/{node}/proxy/healthz"));
        if upgrade {
            request = request.header(CONNECTION, "Upgrade").header(UPGRADE, "SPDY/3.1");
        }
        read_text(cluster.client.send(request.body(kube::client::Body::empty())?).await?).await
    };
    let (symptom, answer) = match timeout(patience, asking).await {
        Ok(Ok((status, body))) => {
            let message = serde_json::from_str::<kube::core::Status>(&body).map_or(body, |status| status.message);
            (Some(Symptom::of(status, &message)), printable(message.trim()))
        }
        Ok(Err(error)) => (Some(Symptom::NotTried), format!("{error:#}")),
        Err(_) => (None, format!("no answer in {patience:?}")),
    };
    Attempt { symptom, answer }
}
