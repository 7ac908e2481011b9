//! What the gateways themselves say of the nodes and the rules.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use anyhow::Context;
use tokio::net::TcpStream;

use crate::config::ADMIN_PORT;
use crate::kube::Cluster;
use crate::status::{Answers, NodeStatus, Progress, RulesStatus, Status, ask_local, ask_pods};
use crate::telemetry::printable;
use crate::wire::NodeName;

/// The joined reports of all the gateways, each of which has just pinged its tunnels.
#[derive(Default)]
pub(super) struct GatewayReports {
    pub nodes: HashMap<NodeName, NodeStatus>,
    pub rules: RulesStatus,
    pub certificates: Progress,
    pub lacks_stored_breaks: bool,
}

/// Where the gateways are.
pub(super) enum Whereabouts<'a> {
    InPods(&'a Cluster),
    /// Such a gateway answers only its own host.
    OnAHost,
}

impl GatewayReports {
    /// The error says why they cannot be asked.
    pub(super) async fn gather(gateways: Whereabouts<'_>, only: Option<&NodeName>) -> Result<Self, String> {
        let path = format!("/nodes?ping=true{}", only.map(|name| format!("&node={name}")).unwrap_or_default());
        let asking = async {
            match gateways {
                Whereabouts::InPods(cluster) => {
                    let Answers { pages, mut failures } = ask_pods(cluster, &path).await?;
                    // The others would show that gateway's nodes as connected.
                    failures.pop().map_or(Ok(()), Err)?;
                    pages.into_iter().map(|(_, page)| page).reduce(Status::merge).context("no gateway answered")
                }
                Whereabouts::OnAHost => {
                    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, ADMIN_PORT)).await;
                    ask_local(socket.ok().context("a gateway on a host can be asked only there")?, &path).await
                }
            }
        };
        let Status { nodes, rules, certificates, lacks_stored_breaks } =
            asking.await.map_err(|error| printable(&format!("{error:#}")))?;
        let nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        Ok(Self { nodes, rules, certificates, lacks_stored_breaks })
    }
}
