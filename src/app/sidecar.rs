//! The gateway in cloudcore's pod.
//!
//! A container that exits makes the pod unready, which takes cloudcore out of its Service and
//! every edge offline. So this never exits on a fault, and it takes new settings without a restart.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::App;
use crate::admin::serve_failure;
use crate::config::{Config, Listen};
use crate::net::Listener;
use crate::telemetry::init_logging;

/// Where `deploy/sidecar.yaml` mounts the optional ConfigMap `edgegate`.
const MOUNTED_SETTINGS: &str = "/etc/edgegate/edgegate.yaml";
/// On the host's network, cloudcore's next pod cannot start until this container has stopped.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);

pub(crate) async fn run_as_sidecar(given: Option<PathBuf>, shutdown: impl Future<Output = ()>) {
    let mut shutdown = pin!(shutdown);
    let file = given.as_deref().unwrap_or(Path::new(MOUNTED_SETTINGS));
    let load = || Config::load((given.is_some() || file.exists()).then_some(file));
    init_logging(load().map(|config| config.log).unwrap_or_default());
    let mut stopping = false;
    while !stopping {
        let mut seen = tokio::fs::read(file).await.ok();
        let started = load().and_then(|mut config| {
            config.limits.drain = config.limits.drain.min(LONGEST_DRAIN);
            App::start(config, None)
        });
        let mut stop = pin!(async {
            let new_settings = async {
                loop {
                    sleep(POLL).await;
                    let current = tokio::fs::read(file).await.ok();
                    if std::mem::replace(&mut seen, current.clone()) != current {
                        match load().and_then(|config| super::Files::load(&config)) {
                            Ok(_) => return info!("the settings have changed; starting again"),
                            Err(fault) => error!("{fault:#}; the previous settings stay in force"),
                        }
                    }
                }
            };
            tokio::select! {
                () = &mut shutdown => stopping = true,
                () = new_settings => {}
            }
        });
        let ran = match started {
            Ok(app) => app.run_until(&mut stop).await,
            Err(fault) => Err(fault),
        };
        if let Err(fault) = ran {
            error!("the gateway is not running, but stays up for cloudcore's sake: {fault:#}");
            tokio::select! {
                () = &mut stop => {}
                _ = timeout(RETRY, report(format!("{fault:#}"))) => {}
            }
        }
    }
}

async fn report(fault: String) {
    match Listener::bind(Listen::default().health, "listen.health", "") {
        Ok(listener) => serve_failure(listener, fault).await,
        Err(_) => std::future::pending().await,
    }
}
