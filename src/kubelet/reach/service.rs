//! Opens the streams for a permit, and turns their failures into refusals.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use http::StatusCode;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::node_port;
use super::pod_pipe::PodPipe;
use super::policy::{Destination, Policy};
use super::request::Request;
use crate::auth::Permit;
use crate::config::Config;
use crate::https::{Context, Refusal, RequestAudit};
use crate::kubelet::body::{Source, read_head};
use crate::kubelet::forward::{Answer, open_stream};
use crate::kubelet::refusal;
use crate::nodes::{Directory, Pod, PodTable};
use crate::telemetry::Decision;
use crate::tunnel::{Purpose, Registry, RequestKind, Share, Stream};
use crate::wire::http::Malformed;
use crate::wire::tunnel::EdgeRequest;

/// An open stream ends this soon after its pod has lost the label.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Reach {
    pub(super) policy: Policy,
    tunnels: Arc<Registry>,
    /// One permit for each connection that a relay carries.
    pub(super) connections: Arc<Semaphore>,
}

impl Reach {
    pub(crate) fn new(
        config: &Config,
        directory: Arc<Directory>,
        pods: Arc<PodTable>,
        tunnels: Arc<Registry>,
    ) -> Arc<Self> {
        let policy = Policy { settings: config.reach.clone(), edge: config.edge.clone(), directory, pods };
        Arc::new(Self { policy, tunnels, connections: Arc::new(Semaphore::new(config.limits.reach_connections)) })
    }

    pub(crate) async fn fetch(
        self: &Arc<Self>,
        permit: &Permit,
        request: Request,
        audit: &mut RequestAudit,
    ) -> Result<Answer, Refusal> {
        let destination = self.policy.destination(permit)?;
        audit.record.decision = Decision::Allow;
        let context = &audit.caller.context;
        match &destination {
            Destination::Node(address) => {
                let stream = self.open(permit, &request.for_node(*address), &purpose(None, false), context)?;
                stream.allow_silence();
                patiently(permit, &destination, context, self.ask_node(permit, *address, stream, &request)).await
            }
            Destination::Pod(pod, port) => {
                let mut pipe = self.open_pod(permit, pod, *port, false, context).await?;
                pipe.write(request.for_pod(*port).as_bytes());
                patiently(permit, &destination, context, read_answer(pipe, &request)).await
            }
        }
    }

    async fn ask_node(
        &self,
        permit: &Permit,
        address: SocketAddr,
        stream: Stream,
        request: &Request,
    ) -> anyhow::Result<Answer> {
        let open = |probe: &EdgeRequest| open_stream(permit, probe, &purpose(None, false), &self.tunnels).ok();
        tokio::select! {
            biased;
            answer = read_answer(stream, request) => answer,
            () = node_port::closed(address, self.policy.edge.port_of(permit.node()), open) => Err(anyhow!(
                "it is closed or filtered at {address}. The program must listen on that address or on all, and not on loopback alone"
            )),
        }
    }

    pub(super) async fn open_pod(
        self: &Arc<Self>,
        permit: &Permit,
        pod: &Arc<Pod>,
        port: u16,
        is_endless: bool,
        context: &Arc<Context>,
    ) -> Result<PodPipe, Refusal> {
        let request = PodPipe::request(pod, self.policy.edge.port_of(permit.node()));
        let stream = self.open(permit, &request, &purpose(Some(pod), is_endless), context)?;
        patiently(permit, &Destination::Pod(pod.clone(), port), context, PodPipe::open(stream, port)).await
    }

    fn open(
        self: &Arc<Self>,
        permit: &Permit,
        request: &EdgeRequest,
        purpose: &Purpose,
        context: &Arc<Context>,
    ) -> Result<Stream, Refusal> {
        let mut stream = open_stream(permit, request, purpose, &self.tunnels)?;
        let (reach, permit, context) = (self.clone(), permit.clone(), context.clone());
        stream.cut_when(async move { reach.withdrawal(&permit, &context).await });
        Ok(stream)
    }

    /// Resolves, with the reason, once the caller has lost its right or the target may no longer be reached.
    pub(super) async fn withdrawal(&self, permit: &Permit, context: &Context) -> String {
        let disallowed = async {
            loop {
                sleep(RECHECK_EVERY).await;
                if let Err(refusal) = self.policy.destination(permit) {
                    return refusal.message;
                }
            }
        };
        tokio::select! { reason = disallowed => reason, reason = context.auth.gatekeeper.revocation(permit) => reason }
    }
}

fn purpose(pod: Option<&Pod>, is_endless: bool) -> Purpose {
    let namespace = pod.and_then(|pod| pod.key.split('/').next()).map(String::from);
    Purpose { share: Share { kind: RequestKind::Reach, namespace }, is_endless }
}

async fn read_answer(mut source: impl Source, request: &Request) -> anyhow::Result<Answer> {
    let (head, input) = read_head(&mut source).await.map_err(|error| match error.is::<Malformed>() {
        true => anyhow!("{error}. Only plain HTTP is carried this way"),
        false => error,
    })?;
    Answer::plain(&head, (request.pass_back)(&head.headers), source, input, request.method == "HEAD")
}

async fn patiently<T>(
    permit: &Permit,
    destination: &Destination,
    context: &Context,
    step: impl Future<Output = anyhow::Result<T>>,
) -> Result<T, Refusal> {
    let patience = context.limits.first_byte;
    let (status, problem) = match timeout(patience, step).await {
        Ok(Ok(done)) => return Ok(done),
        Ok(Err(problem)) => (StatusCode::BAD_GATEWAY, problem),
        Err(_) => (StatusCode::GATEWAY_TIMEOUT, anyhow!("there was no answer within {patience:?} (limits.firstByte)")),
    };
    Err(refusal::from_edge(permit.node(), status, format!("{destination}: {problem}")))
}
