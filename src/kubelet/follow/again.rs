//! Asking edged for a log again, once its edge is back.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::{Instant, sleep, timeout};

use super::cursor::PlaceLost;
use super::leftovers::Leftovers;
use super::query::{Following, Reading};
use crate::auth::{Permit, Revocation};
use crate::config::Limits;
use crate::exchange::{EdgeBody, ReadError, read_head};
use crate::pods::Pods;
use crate::tunnel::{OpenError, Purpose, Router};
use crate::wire::http::{BodyDecoder, Head};
use crate::wire::tunnel::EdgeRequest;

/// After edgecore restarts, its tunnel is up before edged knows its pods.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Why a log cannot go on.
#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("it had no line yet to go on from")]
    NoLine,
    #[error(transparent)]
    PlaceLost(#[from] PlaceLost),
    #[error("its pod has been deleted, and with it any last lines")]
    PodDeleted,
    #[error("the node has not come back; a log outlives a drop of {0:?} (limits.logResume)")]
    NotBack(Duration),
    #[error("the node has connected to the gateway {0}; ask for the log again")]
    Moved(IpAddr),
    #[error("this gateway is stopping; ask for the log again")]
    Stopping,
    #[error("it was resumed {0} times with no new line, and each resume leaves a file open on the node")]
    TooManyResumes(usize),
    #[error("the node's clock has gone back or fallen behind, so lines could be missed")]
    ClockWentBack,
    #[error("the container writes faster than its link carries")]
    NeverCatchesUp,
    #[error("edged has sent nothing for {0:?} (limits.firstByte)")]
    Silent(Duration),
    #[error("edged now answers {0}")]
    Status(StatusCode),
    #[error(transparent)]
    Revoked(Revocation),
    #[error(transparent)]
    Open(OpenError),
    #[error(transparent)]
    Read(#[from] ReadError),
}

/// What it takes to ask edged for the log again.
pub(in crate::kubelet) struct Again {
    pub following: Following,
    pub tunnels: Arc<Router>,
    pub pods: Option<Arc<Pods>>,
    pub leftovers: Arc<Leftovers>,
    pub permit: Permit,
    pub request: EdgeRequest,
    pub purpose: Purpose,
    pub limits: Limits,
}

impl Again {
    /// Returns edged's answer, and when the request for it was sent.
    pub(super) async fn ask_until_answered(&self, reading: Reading) -> Result<(Instant, Head, EdgeBody), Obstacle> {
        let Limits { log_resume, redial_wait, first_byte, .. } = self.limits;
        // An edge's kernel doubles its pause after each lost packet, so it notices a silent drop as late again.
        let patience = log_resume * 2 + redial_wait;
        let deadline = Instant::now() + patience;
        loop {
            self.tunnels.await_redial(self.permit.node(), patience).await;
            let asked = Instant::now();
            match timeout(first_byte, self.ask(reading)).await.map_err(|_| Obstacle::Silent(first_byte))? {
                Ok((head, body)) => return Ok((asked, head, body)),
                Err(Obstacle::Status(_) | Obstacle::Open(_))
                    if Instant::now() < deadline && !self.is_pod_deleted().await =>
                {
                    sleep(RETRY_AFTER).await
                }
                Err(obstacle) => return Err(obstacle),
            }
        }
    }

    async fn ask(&self, reading: Reading) -> Result<(Head, EdgeBody), Obstacle> {
        let request = EdgeRequest { query: self.following.query_for(reading), ..self.request.clone() };
        let mut stream = self.tunnels.open(&self.permit, &request, &self.purpose).map_err(|error| match error {
            OpenError::Offline(_) => Obstacle::NotBack(self.limits.log_resume),
            OpenError::HandedOver(_) => Obstacle::Stopping,
            OpenError::Elsewhere(gateway) => Obstacle::Moved(gateway),
            error => Obstacle::Open(error),
        })?;
        let (head, input) = read_head(&mut stream).await?;
        if head.status != StatusCode::OK {
            return Err(Obstacle::Status(head.status));
        }
        let body = EdgeBody::new(stream, input, BodyDecoder::of(&head).map_err(ReadError::from)?);
        Ok((head, body))
    }

    /// Says whether the API server is sure that the pod has left this node.
    pub(super) async fn is_pod_deleted(&self) -> bool {
        let (Some(pods), Following { namespace, pod, .. }) = (&self.pods, &self.following) else { return false };
        pods.node_of(namespace, pod).await.is_ok_and(|node| node.as_ref() != Some(self.permit.node()))
    }
}
