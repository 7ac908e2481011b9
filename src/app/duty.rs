//! Which replica has a certificate signed and renewed. Each decides alone, from what all of them can see.

use std::net::IpAddr;
use std::sync::Arc;

use crate::local::is_local_address;
use crate::nodes::Directory;
use crate::pki::Subject;
use crate::tunnel::Registry;

pub(super) struct Duty {
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub advertised: Option<IpAddr>,
}

impl Duty {
    /// It is the duty of the replica that has the node's tunnel, or had it last, and otherwise of the first one.
    pub(super) fn is_ours(&self, subject: &Subject) -> bool {
        let holder = match subject {
            Subject::Node(name) if self.tunnels.session(name).is_ok() => return true,
            Subject::Node(name) => self.directory.node(name.as_str()).and_then(|node| node.holder?.address),
            Subject::Shared(_) | Subject::Fleet => None,
        };
        let ready: Vec<_> = self.directory.replicas().borrow().ready().collect();
        let responsible = holder.filter(|holder| ready.contains(holder)).or(ready.into_iter().min());
        responsible.is_none_or(|ip| Some(ip) == self.advertised || is_local_address(ip))
    }
}
