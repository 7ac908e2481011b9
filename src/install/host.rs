//! The chart's work on a cloud node itself: the state folder, and what is left after an uninstall.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};

use super::{Installer, until};
use crate::doctor::workloads::{GATEWAY, Workloads, get};
use crate::relay::remove_rules;

const CLEANUP: &str = "edgegate-cleanup";
/// A relay that hangs is killed after 10 s.
const RELAY_STOP: Duration = Duration::from_secs(40);
const PATIENCE: Duration = Duration::from_secs(45);

/// A kubelet creates a host folder for root, and the gateway is not root.
pub(crate) fn own_state_folder(folder: &Path, user: u32) -> anyhow::Result<()> {
    (fs::set_permissions(folder, Permissions::from_mode(0o700)).and_then(|()| chown(folder, Some(user), Some(user))))
        .with_context(|| format!("cannot give {} to the user {user}", folder.display()))
}

/// Removes the serving keys, and the rules of a relay that was killed.
pub(crate) async fn clean_host(state_folder: &Path, relay_port: u16) -> anyhow::Result<()> {
    let rules = until(RELAY_STOP, async || remove_rules(relay_port).await).await;
    match fs::remove_dir_all(state_folder.join("certificates")) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("cannot remove the serving keys"),
        _ => rules,
    }
}

/// A node that is down is only reported: a gateway there gives way to cloudStream by itself.
pub(super) async fn await_cleanup(installer: &Installer) -> anyhow::Result<()> {
    let cluster = &installer.cluster;
    let stopped = until(PATIENCE, async || {
        ensure!(Workloads::read(cluster).await?.chart_pods.is_empty(), "a gateway's pod has not stopped");
        Ok(())
    });
    ensure!(get::<Deployment>(cluster, GATEWAY).await?.is_none(), "the chart is still installed; run `helm uninstall`");
    let cleaned = until(PATIENCE, async || {
        let Some(cleanup) = get::<DaemonSet>(cluster, CLEANUP).await? else { return Ok(()) };
        let status = cleanup
            .status
            .filter(|status| status.observed_generation.is_some())
            .context("the clean-up has not begun")?;
        let left = status.desired_number_scheduled - status.number_ready;
        ensure!(left <= 0, "{left} cloud nodes were not cleaned");
        Ok(())
    });
    if let Err(fault) = stopped.await.and(cleaned.await) {
        (installer.say)(&format!("Warning: {fault:#}. docs/install.md says how to clean a node by hand."));
    }
    Ok(())
}
