//! The four listening ports. Each is closed while cloudcore's settings say that cloudcore needs it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::reservations::Reservations;
use crate::config::{Config, Listen};
use crate::net::Listener;

/// Short, so that a restart that overlaps the old process costs no time.
const RETRY: Duration = Duration::from_millis(50);
const CLOUD_STREAM: &str =
    "If cloudcore holds it, turn cloudStream off (modules.cloudStream.enable: false) and restart cloudcore";
const OTHER: &str = "Stop the program that holds it";

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    Starting,
    Listening,
    Reserved(String),
    Taken(String),
}

pub(super) struct Port {
    setting: &'static str,
    hint: &'static str,
    address: SocketAddr,
    /// Health must answer even while the API server is away, so it does not wait for cloudcore's settings.
    waits_for_cloudcore: bool,
    reservations: watch::Receiver<Reservations>,
    bound_ahead: Mutex<Option<Listener>>,
    state: Mutex<State>,
}

#[derive(Clone)]
pub(super) struct Ports {
    pub kubelet: Arc<Port>,
    pub tunnel: Arc<Port>,
    pub admin: Arc<Port>,
    pub health: Arc<Port>,
}

impl Ports {
    /// With no cluster, a port that is taken is an error. Otherwise it is waited for.
    pub(super) fn new(
        Config { listen, nodes, .. }: &Config,
        reservations: &watch::Receiver<Reservations>,
    ) -> anyhow::Result<Self> {
        let port = |setting, address: SocketAddr, hint| {
            let now = nodes.is_some() || address.port() == 0;
            // With port 0 this still finds an address that is not this host's.
            let listener =
                Listener::bind(SocketAddr::new(address.ip(), if now { address.port() } else { 0 }), setting, hint)?;
            anyhow::Ok(Arc::new(Port {
                setting,
                hint,
                address: if now { listener.address() } else { address },
                waits_for_cloudcore: hint == CLOUD_STREAM,
                reservations: reservations.clone(),
                bound_ahead: Mutex::new(now.then_some(listener)),
                state: Mutex::new(State::Starting),
            }))
        };
        Ok(Self {
            kubelet: port("listen.kubelet", listen.kubelet, CLOUD_STREAM)?,
            tunnel: port("listen.tunnel", listen.tunnel, CLOUD_STREAM)?,
            admin: port("listen.admin", listen.admin, OTHER)?,
            health: port("listen.health", listen.health, OTHER)?,
        })
    }

    pub(super) fn addresses(&self) -> Listen {
        let Self { kubelet, tunnel, admin, health } = self;
        Listen { kubelet: kubelet.address, tunnel: tunnel.address, admin: admin.address, health: health.address }
    }

    /// Why callers or edges cannot connect.
    pub(super) fn obstacle(&self) -> Option<String> {
        [&self.kubelet, &self.tunnel].into_iter().find_map(|port| match port.state() {
            State::Starting => Some("cloudcore's settings have not been read".into()),
            State::Listening => None,
            State::Reserved(reason) | State::Taken(reason) => Some(reason),
        })
    }

    pub(super) fn are_left_to_cloudcore(&self) -> bool {
        [&self.kubelet, &self.tunnel].iter().any(|port| matches!(port.state(), State::Reserved(_)))
    }
}

impl Port {
    /// Runs `serve` whenever the port can be held. Returns only if `serve` does.
    pub(super) async fn keep<Serving: Future<Output = ()>>(self: Arc<Self>, serve: impl Fn(Listener) -> Serving) {
        let mut reservations = self.reservations.clone();
        loop {
            let objection = self.objection(&reservations.borrow_and_update());
            if let Some(state) = objection {
                self.enter(state);
                reservations.changed().await.ok();
                continue;
            }
            let ahead = self.bound_ahead.lock().take();
            match ahead.map_or_else(|| Listener::bind(self.address, self.setting, self.hint), Ok) {
                Ok(listener) => {
                    self.enter(State::Listening);
                    tokio::select! {
                        () = serve(listener) => return,
                        Ok(()) = async { reservations.wait_for(|now| self.objection(now).is_some()).await.map(drop) } => {}
                    }
                }
                Err(error) => {
                    self.enter(State::Taken(format!("{error:#}")));
                    sleep(RETRY).await;
                }
            }
        }
    }

    fn objection(&self, reservations: &Reservations) -> Option<State> {
        match reservations {
            None => self.waits_for_cloudcore.then_some(State::Starting),
            Some(reserved) => reserved.get(&self.address.port()).cloned().map(State::Reserved),
        }
    }

    fn state(&self) -> State {
        self.state.lock().clone()
    }

    fn enter(&self, state: State) {
        let previous = std::mem::replace(&mut *self.state.lock(), state.clone());
        match state {
            _ if state == previous => {}
            State::Reserved(reason) => warn!("{reason}"),
            State::Taken(reason) => warn!("{reason}. Waiting for it"),
            State::Listening if previous != State::Starting => info!("{} is free, and now served", self.address),
            State::Listening | State::Starting => {}
        }
    }
}
