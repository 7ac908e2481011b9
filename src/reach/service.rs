//! Opens the streams for a permit, and reads the answers on them.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::anyhow;
use tokio::time::timeout;

use super::node_port;
use super::pod_pipe::PodPipe;
use super::policy::{Destination, Policy};
use super::request::Request;
use crate::auth::Permit;
use crate::config::{Config, Limits};
use crate::exchange::{Answer, NodeFault, ReadError, Source, open_stream, read_head};
use crate::https::{Refusal, RequestAudit};
use crate::net::Slots;
use crate::nodes::Directory;
use crate::pods::{Pod, PodTable};
use crate::tunnel::{Purpose, RequestKind, Router, Share, Span};
use crate::wire::http::BadAnswer;
use crate::wire::tunnel::EdgeRequest;

/// The gateway's half of reach.
pub(crate) struct Reach {
    pub(super) policy: Arc<Policy>,
    pub(super) limits: Limits,
    /// A slot for each connection that a relay carries, held by the address that it came from.
    pub(super) connections: Arc<Slots<IpAddr>>,
    tunnels: Arc<Router>,
}

impl Reach {
    /// Makes the service. `pods` holds the labelled pods.
    pub(crate) fn new(config: &Config, directory: Arc<Directory>, pods: Arc<PodTable>, tunnels: Arc<Router>) -> Self {
        let policy = Arc::new(Policy { settings: config.reach.clone(), edge: config.edge.clone(), directory, pods });
        Self {
            policy,
            limits: config.limits.clone(),
            connections: Slots::new(config.limits.reach_connections),
            tunnels,
        }
    }

    /// Sends one request to the permit's port. `holder` is the user or the address whose share of streams it takes.
    pub(crate) async fn fetch(
        &self,
        permit: &Permit,
        holder: &str,
        request: Request,
        audit: &mut RequestAudit,
    ) -> Result<Answer, Refusal> {
        let (destination, permit) = self.policy.admit(permit)?;
        audit.permitted(&permit);
        let purpose = purpose(&destination, holder, Span::Finite);
        let answer = match &destination {
            Destination::Node(address) => {
                if request.path == "/metrics" {
                    audit.mark_routine();
                }
                self.tunnels.await_redial(permit.node(), self.limits.redial_wait).await;
                let open = |request: &EdgeRequest| open_stream(&self.tunnels, &permit, request, &purpose);
                let stream = open(&request.for_node(*address))?;
                stream.allow_silence();
                let closed = node_port::closed(*address, self.policy.edge.port_of(permit.node()), |it| open(it).ok());
                let answer = async {
                    tokio::select! {
                        biased;
                        answer = read_answer(stream, &request) => answer,
                        problem = closed => Err(problem),
                    }
                };
                self.patiently(&permit, &destination, answer).await
            }
            Destination::Pod(pod, port) => {
                let mut pipe = self.open_pod(&permit, pod, *port, &purpose).await?;
                pipe.write(request.for_pod(*port).as_bytes());
                self.patiently(&permit, &destination, read_answer(pipe, &request)).await
            }
        };
        Ok(answer?)
    }

    pub(super) async fn open_pod(
        &self,
        permit: &Permit,
        pod: &Arc<Pod>,
        port: u16,
        purpose: &Purpose,
    ) -> Result<PodPipe, NodeFault> {
        let request = PodPipe::request(pod, self.policy.edge.port_of(permit.node()));
        self.tunnels.await_redial(permit.node(), self.limits.redial_wait).await;
        let stream = open_stream(&self.tunnels, permit, &request, purpose)?;
        self.patiently(permit, &Destination::Pod(pod.clone(), port), PodPipe::open(stream, port)).await
    }

    async fn patiently<T>(
        &self,
        permit: &Permit,
        destination: &Destination,
        step: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, NodeFault> {
        let patience = self.limits.first_byte;
        let silence = || format!("{destination}: there was no answer within {patience:?} (limits.firstByte)");
        let done = timeout(patience, step).await.map_err(|_| NodeFault::Silent(permit.node().clone(), silence()))?;
        done.map_err(|problem| NodeFault::Broken(permit.node().clone(), format!("{destination}: {problem}")))
    }
}

pub(super) fn purpose(destination: &Destination, holder: &str, span: Span) -> Purpose {
    let namespace = match destination {
        Destination::Node(_) => None,
        Destination::Pod(pod, _) => pod.key.split('/').next().map(String::from),
    };
    Purpose { share: Share { kind: RequestKind::Reach, caller: holder.into(), namespace }, span }
}

async fn read_answer(mut source: impl Source, request: &Request) -> anyhow::Result<Answer> {
    let (head, input) = read_head(&mut source).await.map_err(|error| match error {
        ReadError::BadAnswer(BadAnswer::Malformed(_)) => anyhow!("{error}. Only plain HTTP is carried this way"),
        error => error.into(),
    })?;
    Answer::plain(request.method, &head, (request.pass_back)(&head.headers), source, input)
}
