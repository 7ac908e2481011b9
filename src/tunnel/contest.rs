//! Which of two connections that claim one node holds its tunnel.
//!
//! cloudcore will sign one edge a certificate in another's name, and clones share a key and often an address. So a
//! session that answers stays.
//!
//! This decides within one gateway. `nodes::holding` applies the same rule between gateways.

use super::Session;
use crate::wire::diagnosis::{CLONE_FIX, Code, Diagnosis};

/// Succeeds if `new` may replace `old`. `earlier_refusal` is the last one for this node, if that was lately.
pub(super) async fn contest(
    old: &Session,
    new: &Session,
    earlier_refusal: Option<&Diagnosis>,
) -> Result<(), Diagnosis> {
    let looks_the_same = old.credential == new.credential && old.peer.ip() == new.peer.ip();
    // A tunnel that is not being read cannot answer, and must not keep its own edge out. A clone has
    // been dialling all along, and so was refused before.
    let cannot_be_asked = old.state.lock().pushing_back && earlier_refusal.is_none();
    match (old.credential.shared, new.credential.shared) {
        (false, true) => Err(Diagnosis::new(
            Code::TunnelRefused,
            format!("it has a shared identity, and {} holds the tunnel with this node's own", old.peer),
        )),
        _ if looks_the_same && cannot_be_asked => Ok(()),
        _ if old.answers().await => Err(held_by(old)),
        _ => Ok(()),
    }
}

pub(super) fn held_by(holder: &Session) -> Diagnosis {
    two_machines(&format!("{} holds this node's tunnel and still answers", holder.peer))
}

pub(super) fn two_machines(seen: &str) -> Diagnosis {
    let detail = format!("{seen}. Two machines seem to claim this node, as clones of one disk do");
    Diagnosis::new(Code::TwoMachines, detail).with_fix(CLONE_FIX)
}
