//! The ports that Services offer at their external and load-balancer addresses.
//!
//! Those addresses take nothing from a node, since tenants choose them. But an edge must not draw these ports'
//! traffic either.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Service;

use super::Multimap;

#[derive(Default)]
pub(super) struct ServicePorts {
    by_service: HashMap<String, Offer>,
    by_address: Multimap<IpAddr, String>,
}

#[derive(Default, PartialEq, Eq)]
struct Offer {
    addresses: Vec<IpAddr>,
    ports: Vec<u16>,
}

/// Returns a Service's external IPs, and its load balancer's.
pub(crate) fn external_addresses(service: &Service) -> Vec<IpAddr> {
    let external = service.spec.iter().flat_map(|spec| spec.external_ips.iter().flatten());
    let balancers = service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    let balanced = balancers.flatten().filter_map(|ingress| ingress.ip.as_ref());
    external.chain(balanced).filter_map(|ip| ip.parse().ok()).collect()
}

impl Offer {
    fn of(service: &Service) -> Self {
        let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
        Self {
            addresses: external_addresses(service),
            ports: ports.filter_map(|port| u16::try_from(port.port).ok()).collect(),
        }
    }
}

impl ServicePorts {
    /// Returns the addresses whose ports may have changed.
    pub(super) fn put(&mut self, key: &str, service: &Service) -> Vec<IpAddr> {
        let new = Offer::of(service);
        if self.by_service.get(key) == Some(&new) {
            return Vec::new();
        }
        let mut changed = self.by_service.remove(key).unwrap_or_default().addresses;
        let name = key.to_owned();
        changed.iter().for_each(|address| self.by_address.remove(address, &name));
        new.addresses.iter().for_each(|address| self.by_address.insert(*address, name.clone()));
        changed.extend(&new.addresses);
        if !new.addresses.is_empty() {
            self.by_service.insert(name, new);
        }
        changed
    }

    pub(super) fn contains(&self, target: SocketAddr) -> bool {
        let services = self.by_address.get(&target.ip()).iter();
        services.filter_map(|key| self.by_service.get(key)).any(|offer| offer.ports.contains(&target.port()))
    }
}
