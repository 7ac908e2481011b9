//! Opens the streams for a permit, and turns their failures into refusals.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use http::StatusCode;
use tokio::time::{sleep, timeout};

use super::node_port;
use super::pod_pipe::PodPipe;
use super::policy::{Destination, Policy};
use super::request::Request;
use crate::auth::Permit;
use crate::config::Config;
use crate::https::{Caller, Context, Refusal, RequestAudit};
use crate::kubelet::body::{Source, read_head};
use crate::kubelet::forward::{Answer, open_stream};
use crate::kubelet::refusal;
use crate::net::Places;
use crate::nodes::{Directory, Pod, PodTable};
use crate::telemetry::Decision;
use crate::tunnel::{Purpose, Registry, RequestKind, Share, Stream};
use crate::wire::http::BadAnswer;
use crate::wire::tunnel::EdgeRequest;

/// An open stream ends this soon after its pod has lost the label.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Reach {
    pub(super) policy: Policy,
    tunnels: Arc<Registry>,
    /// A place for each connection that a relay carries, held by the address that it came from.
    pub(super) connections: Arc<Places<IpAddr>>,
}

impl Reach {
    pub(crate) fn new(
        config: &Config,
        directory: Arc<Directory>,
        pods: Arc<PodTable>,
        tunnels: Arc<Registry>,
    ) -> Arc<Self> {
        let policy = Policy { settings: config.reach.clone(), edge: config.edge.clone(), directory, pods };
        Arc::new(Self { policy, tunnels, connections: Places::new(config.limits.reach_connections) })
    }

    pub(crate) async fn fetch(
        self: &Arc<Self>,
        permit: &Permit,
        request: Request,
        audit: &mut RequestAudit,
    ) -> Result<Answer, Refusal> {
        let destination = self.policy.destination(permit)?;
        audit.record.decision = Decision::Allow;
        let (caller, context) = (&audit.caller, &audit.caller.context);
        match &destination {
            Destination::Node(address) => {
                let purpose = purpose(permit, caller, None, false);
                let stream = self.open(permit, &request.for_node(*address), &purpose, caller)?;
                stream.allow_silence();
                patiently(permit, &destination, context, self.ask_node(permit, *address, stream, &request, &purpose))
                    .await
            }
            Destination::Pod(pod, port) => {
                let mut pipe = self.open_pod(permit, pod, *port, false, caller).await?;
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
        purpose: &Purpose,
    ) -> anyhow::Result<Answer> {
        let open = |probe: &EdgeRequest| open_stream(permit, probe, purpose, &self.tunnels).ok();
        tokio::select! {
            biased;
            answer = read_answer(stream, request) => answer,
            () = node_port::closed(address, self.policy.edge.port_of(permit.node()), open) => Err(anyhow!(
                "it is closed or filtered at {address}. The program must listen on that address or on all, and not on loopback alone. \
                 If edgecore has HTTP_PROXY set, it dials that proxy instead, unless its NO_PROXY covers the address"
            )),
        }
    }

    pub(super) async fn open_pod(
        self: &Arc<Self>,
        permit: &Permit,
        pod: &Arc<Pod>,
        port: u16,
        is_endless: bool,
        caller: &Arc<Caller>,
    ) -> Result<PodPipe, Refusal> {
        let request = PodPipe::request(pod, self.policy.edge.port_of(permit.node()));
        let stream = self.open(permit, &request, &purpose(permit, caller, Some(pod), is_endless), caller)?;
        patiently(permit, &Destination::Pod(pod.clone(), port), &caller.context, PodPipe::open(stream, port)).await
    }

    fn open(
        self: &Arc<Self>,
        permit: &Permit,
        request: &EdgeRequest,
        purpose: &Purpose,
        caller: &Arc<Caller>,
    ) -> Result<Stream, Refusal> {
        let mut stream = open_stream(permit, request, purpose, &self.tunnels)?;
        let (reach, permit, caller) = (self.clone(), permit.clone(), caller.clone());
        stream.cut_when(async move { reach.withdrawal(&permit, &caller).await });
        Ok(stream)
    }

    /// Resolves, with the reason, once the caller has lost its right or the target may no longer be reached.
    pub(super) async fn withdrawal(&self, permit: &Permit, caller: &Caller) -> String {
        let disallowed = async {
            loop {
                sleep(RECHECK_EVERY).await;
                if let Err(refusal) = self.policy.destination(permit) {
                    return refusal.message;
                }
            }
        };
        tokio::select! { reason = disallowed => reason, reason = caller.cut_off(permit) => reason }
    }
}

fn purpose(permit: &Permit, caller: &Caller, pod: Option<&Pod>, is_endless: bool) -> Purpose {
    let caller = if caller.is_anonymous() { caller.source.ip().to_string() } else { permit.user().into() };
    let namespace = pod.and_then(|pod| pod.key.split('/').next()).map(String::from);
    Purpose { share: Share { kind: RequestKind::Reach, caller, namespace }, is_endless }
}

async fn read_answer(mut source: impl Source, request: &Request) -> anyhow::Result<Answer> {
    let (head, input) = read_head(&mut source).await.map_err(|error| {
        match matches!(error.downcast_ref(), Some(BadAnswer::Malformed(_))) {
            true => anyhow!("{error}. Only plain HTTP is carried this way"),
            false => error,
        }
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
