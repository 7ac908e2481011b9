//! `edgegate demo`

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{bail, ensure};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::app::App;
use crate::config::Config;
use crate::sim::{Caller, Dial, Setup, demo_kubelet};
use crate::telemetry::say;
use crate::tls::{HTTP_1, certified_key, server_config};
use crate::wire::Protocol;

const CLOUDCORE: &str = "10.77.0.3";
const EDGE_A: &str = "192.168.1.100";
const EDGE_B: &str = "192.168.2.100";
const LOGS: &str = "/containerLogs/default/web/main";

/// Show the fault and the fix, with two simulated edges on loopback; needs no root and no cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  edgegate demo\n  edgegate demo --keep")]
pub(crate) struct Arguments {
    /// Stay up afterwards, and print curl commands to try
    #[arg(long)]
    keep: bool,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let termination = super::termination()?;
        let setup = Setup::new(&[("edge-a", &[EDGE_A]), ("edge-b", &[EDGE_B])])?;
        say(format_args!(
            "1. Without edgegate. The API server dials edge-a at {EDGE_A} and lands on one fixed certificate."
        ));
        say(format_args!("   {}\n", fixed_certificate_failure(&setup).await?));

        let app = App::start(Config::load(Some(&setup.write_settings()?))?, None, None)?;
        let addresses = app.addresses;
        let mut edges = Vec::new();
        for name in ["edge-a", "edge-b"] {
            let edge = setup.dialler(addresses.tunnel, name)?.start(demo_kubelet);
            edge.connected().await?;
            edges.push(edge);
        }
        tour(&setup.caller(addresses.kubelet, Some(&setup.api_server))?).await?;

        say("5. Without a client certificate.");
        let refused = setup.caller(addresses.kubelet, None)?.get(Dial::Host("edge-a"), LOGS).await?;
        ensure!(refused.status == 401, "an anonymous caller got {}", refused.status);
        say(format_args!("   {}: {}", refused.status, refused.text));

        if self.keep {
            suggest_commands(&setup, addresses.kubelet, addresses.admin);
            return app.run_until(termination).await;
        }
        say("Done. `edgegate demo --keep` stays up for you to try.");
        app.run_until(async {}).await
    }
}

async fn fixed_certificate_failure(setup: &Setup) -> anyhow::Result<String> {
    let (chain, key) = setup.server_ca.server("cloudcore", &[CLOUDCORE])?.parse()?;
    let acceptor = TlsAcceptor::from(server_config(certified_key(chain, key)?.into(), &[HTTP_1])?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let caller = setup.caller(listener.local_addr()?, Some(&setup.api_server))?;
    let serving = async { acceptor.accept(listener.accept().await?.0).await };
    match tokio::join!(caller.handshake(Dial::Host(EDGE_A)), serving).0 {
        Ok(_) => bail!("a certificate for {CLOUDCORE} passed for {EDGE_A}"),
        Err(error) => Ok(format!("x509: {error}")),
    }
}

async fn tour(caller: &Caller) -> anyhow::Result<()> {
    say(format_args!("2. With edgegate. The same dial; a DNAT on another host has hidden where it was going."));
    show_logs(caller, Dial::Host(EDGE_A)).await?;
    say("3. Dialled by name, so SNI says which node.");
    show_logs(caller, Dial::Host("edge-b")).await?;
    say("4. With the original destination known, as after a local DNAT or the relay.");
    for (protocol, address) in [(Protocol::Spdy, EDGE_A), (Protocol::WebSocket, EDGE_B)] {
        let connection = caller.connect(Dial::Relayed(SocketAddr::new(address.parse()?, 10351))).await?;
        say(format_args!("   verified {}", connection.certificate));
        let outcome = connection.exec(protocol, "web", &["hostname"]).await?.finish().await?;
        ensure!(outcome.exit == Ok(0), "exec failed: {:?}", outcome.exit);
        say(format_args!("   exec hostname over {}: {}", protocol.name(), String::from_utf8_lossy(&outcome.stdout)));
    }
    Ok(())
}

async fn show_logs(caller: &Caller, dial: Dial<'_>) -> anyhow::Result<()> {
    let mut connection = caller.connect(dial).await?;
    say(format_args!("   verified {}", connection.certificate));
    let page = connection.get(LOGS, &[]).await?;
    ensure!(page.status == 200, "logs failed: {}", page.text);
    say(format_args!("   logs: {}", page.text));
    Ok(())
}

fn suggest_commands(setup: &Setup, kubelet: SocketAddr, admin: SocketAddr) {
    let file = |name| setup.path(name).display().to_string();
    let curl = format!(
        "curl --noproxy '*' --connect-to ::{kubelet} --cacert '{}' --cert '{}' --key '{}'",
        file("server-ca.crt"),
        file("apiserver.crt"),
        file("apiserver.key")
    );
    say("The gateway stays up until Ctrl-C. Try:");
    say(format_args!("  {curl} https://{EDGE_A}:10351{LOGS}"));
    say(format_args!("  {curl} https://edge-b:10351/stats/summary"));
    say(format_args!("  curl --noproxy '*' http://{admin}/nodes"));
}
