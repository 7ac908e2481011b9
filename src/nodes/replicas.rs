//! The gateways that there are, whether the chart's Service lists them or KubeEdge's `tunnelport` record.

use std::net::IpAddr;

use tokio::time::Instant;

use crate::config::EDGED_PORT;

/// One address of a gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Replica {
    pub ip: IpAddr,
    pub source: Source,
}

/// Where a gateway is listed, with what that says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    /// The record gives the kubelet port that KubeEdge's DNAT sends here, and says nothing of health.
    Record {
        port: u16,
    },
    Pod(PodState),
}

/// What Kubernetes says of a gateway's pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PodState {
    Ready,
    /// It takes no new tunnels, and hands over those that it has.
    Stopping,
    NotReady,
}

impl Replica {
    /// Returns the port on Nodes that leads to it. The chart's gateways all share edged's own.
    pub(crate) fn kubelet_port(self) -> u16 {
        match self.source {
            Source::Record { port } => port,
            Source::Pod(_) => EDGED_PORT,
        }
    }

    /// Says whether it is known to take new tunnels.
    pub(crate) fn is_ready(self) -> bool {
        self.source == Source::Pod(PodState::Ready)
    }

    /// Says whether it is handing its tunnels over.
    pub(crate) fn is_stopping(self) -> bool {
        self.source == Source::Pod(PodState::Stopping)
    }

    /// Says whether it can have tunnels. This is the one meaning of a live gateway.
    pub(crate) fn may_hold_tunnels(self) -> bool {
        self.source != Source::Pod(PodState::NotReady)
    }
}

/// All the gateways, sorted by address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Replicas {
    list: Vec<Replica>,
    /// When one that could have tunnels last went away, and so sent its edges looking for another.
    pub last_loss: Option<Instant>,
}

impl Replicas {
    /// Replaces the list, and says whether that changed it.
    pub(crate) fn replace(&mut self, list: Vec<Replica>, now: Instant) -> bool {
        let old = std::mem::replace(&mut self.list, list);
        if old.iter().any(|it| it.may_hold_tunnels() && !self.get(it.ip).is_some_and(Replica::may_hold_tunnels)) {
            self.last_loss = Some(now);
        }
        old != self.list
    }

    /// Returns every gateway.
    pub(crate) fn all(&self) -> impl Iterator<Item = Replica> {
        self.list.iter().copied()
    }

    /// Returns the gateway at this address.
    pub(crate) fn get(&self, ip: IpAddr) -> Option<Replica> {
        self.all().find(|replica| replica.ip == ip)
    }

    /// Returns the addresses of those that are known to take new tunnels.
    pub(crate) fn ready(&self) -> impl Iterator<Item = IpAddr> {
        self.all().filter(|replica| replica.is_ready()).map(|replica| replica.ip)
    }

    /// Says whether the chart's Service lists any.
    pub(crate) fn has_pods(&self) -> bool {
        self.all().any(|replica| matches!(replica.source, Source::Pod(_)))
    }

    /// Says whether this kubelet port leads to one.
    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.all().any(|replica| replica.kubelet_port() == port)
    }
}

#[cfg(test)]
impl Replicas {
    /// Makes a list of gateways at 10.0.0.N.
    pub(crate) fn of(hosts: &[(u8, Source)]) -> Self {
        let list = hosts.iter().map(|&(host, source)| Replica { ip: [10, 0, 0, host].into(), source }).collect();
        Self { list, last_loss: None }
    }
}
