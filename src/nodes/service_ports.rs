//! The ports that Services offer at their external and load-balancer addresses.
//!
//! Those addresses take nothing from a node, since tenants choose them. But an edge must not draw these ports'
//! traffic either.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Service;

#[derive(Default)]
pub(crate) struct ServicePorts {
    by_service: HashMap<String, Offer>,
    by_address: HashMap<IpAddr, Vec<String>>,
}

#[derive(Default, PartialEq, Eq)]
struct Offer {
    addresses: Vec<IpAddr>,
    ports: Vec<u16>,
}

/// A Service's external IPs, and its load balancer's.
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
            ports: ports.filter_map(|port| port.port.try_into().ok()).collect(),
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
        for address in &changed {
            let services = self.by_address.entry(*address).or_default();
            services.retain(|other| other != key);
            if services.is_empty() {
                self.by_address.remove(address);
            }
        }
        for address in &new.addresses {
            self.by_address.entry(*address).or_default().push(key.to_owned());
            changed.push(*address);
        }
        if !new.addresses.is_empty() {
            self.by_service.insert(key.to_owned(), new);
        }
        changed
    }

    pub(super) fn contains(&self, target: SocketAddr) -> bool {
        let services = self.by_address.get(&target.ip()).into_iter().flatten();
        services.filter_map(|key| self.by_service.get(key)).any(|offer| offer.ports.contains(&target.port()))
    }
}
