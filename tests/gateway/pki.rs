//! CAs and certificates as distributions and people make them. `openssl` makes the files.

use std::process::Command;
use std::sync::Arc;

use edgegate::internals::{Caller, Identity, Setup, TestCa, provider};
use rcgen::{KeyPair, SigningKey};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::commands::assert_rejected;
use crate::fixture::{A, Fleet, setup};
use crate::support::Gateway;

const CA: &str = "-days 9 -addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign";

fn prepared(script: &str) -> Setup {
    let setup = setup(&json!({}));
    let output = Command::new("sh").args(["-ec", script]).env("CA", CA).current_dir(setup.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    setup
}

/// `script` leaves the issuer in `server-ca.*`, and what the API server trusts in `root.crt`.
async fn assert_issues(script: &str) {
    let gateway = Gateway::start(prepared(script)).await;
    let caller = Caller::new(gateway.kubelet, &gateway.read("root.crt"), None).unwrap();
    caller.handshake(A).await.unwrap_or_else(|error| panic!("{script}: {error}"));
}

#[tokio::test]
async fn every_usual_key_type_and_encoding_signs() {
    for key in [
        "openssl genrsa -traditional 2048",
        "openssl genpkey -algorithm RSA",
        "openssl ecparam -name prime256v1 -genkey",
        "openssl ecparam -name secp384r1 -genkey -noout",
        "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    ] {
        assert_issues(&format!("{key} >server-ca.key; openssl req -x509 -key server-ca.key -subj /O=x/CN=ca $CA | tee root.crt >server-ca.crt")).await;
    }
}

#[tokio::test]
async fn a_k3s_ca_with_serial_zero_signs() {
    assert_issues("openssl req -x509 -key server-ca.key -subj /CN=k3s-server-ca@1700000000 -set_serial 0 $CA | tee root.crt >server-ca.crt").await;
}

#[tokio::test]
async fn a_rotated_k3s_ca_signs_with_its_first_key_and_sends_its_chain() {
    assert_issues(
        "for name in root middle new; do openssl ecparam -name prime256v1 -genkey -noout >$name.key; done
        openssl req -x509 -key root.key -subj /CN=root $CA >root.crt
        openssl req -x509 -key middle.key -subj /CN=middle -CA root.crt -CAkey root.key $CA >middle.crt
        openssl req -x509 -key new.key -subj /CN=new -CA middle.crt -CAkey middle.key $CA >new.crt
        cat new.crt middle.crt root.crt server-ca.crt >bundle; mv bundle server-ca.crt
        cat new.key server-ca.key >bundle; mv bundle server-ca.key",
    )
    .await;
}

#[tokio::test]
async fn files_saved_on_windows_with_text_above_the_block_sign() {
    assert_issues(
        r"cp server-ca.crt root.crt; cp server-ca.key plain.key
        { printf '\357\273\277'; openssl x509 -text -in root.crt; cat plain.key; } | sed 's/$/\r/' | tee server-ca.key >server-ca.crt",
    )
    .await;
}

#[test]
fn a_file_that_cannot_work_names_the_cause() {
    for (script, parts) in [
        (
            "openssl pkey -in server-ca.key -aes256 -passout pass:x >new; mv new server-ca.key",
            ["encrypted", "openssl pkey"],
        ),
        (
            "openssl ec -in server-ca.key -aes256 -passout pass:x >new; mv new server-ca.key",
            ["encrypted", "openssl pkey"],
        ),
        ("openssl x509 -in client-ca.crt -outform der >new; mv new client-ca.crt", ["client-ca.crt", "-inform der"]),
        (
            "openssl req -x509 -key server-ca.key -subj /DC=example/DC=corp/CN=ca $CA >server-ca.crt",
            ["repeats an attribute", "csr"],
        ),
    ] {
        assert_rejected(&prepared(script), &parts);
    }
}

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let size: Vec<_> = content.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    let long_form = if content.len() < 128 { vec![] } else { vec![0x80 | u8::try_from(size.len()).unwrap()] };
    [&[tag][..], &long_form, &size, content].concat()
}

/// As MicroK8s has it. Newer `openssl` no longer makes these, so the version and extensions are cut out here.
fn version_1(ca: &TestCa) -> (Vec<u8>, Identity) {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    const ECDSA_WITH_SHA256: [u8; 10] = [6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];
    let identity = ca.client("system:apiserver").unwrap();
    let (chain, _) = identity.parse().unwrap();
    let (_, parsed) = x509_parser::parse_x509_certificate(&chain[0]).unwrap();
    let signed: &[u8] = parsed.tbs_certificate.as_ref();
    let end_of = |part: &[u8]| signed.windows(part.len()).position(|window| window == part).unwrap() + part.len();
    let signed = der(0x30, &signed[end_of(&VERSION_3)..end_of(parsed.public_key().raw)]);
    let signature = KeyPair::from_pem(&ca.identity.key).unwrap().sign(&signed).unwrap();
    (der(0x30, &[signed, der(0x30, &ECDSA_WITH_SHA256), der(3, &[&[0], &signature[..]].concat())].concat()), identity)
}

#[tokio::test]
async fn an_x509_v1_client_certificate_needs_the_cas_signature_and_its_own_key() {
    let fleet = Fleet::new().await;
    let genuine = version_1(&fleet.setup.client_ca);
    let forged = version_1(&TestCa::new("client-ca").unwrap());
    for version in [&TLS12, &TLS13] {
        // The wrong key fails the handshake, so there is no answer at all.
        for (certificate, key, status) in
            [(&genuine.0, &genuine.1, Some("200")), (&forged.0, &forged.1, Some("401")), (&genuine.0, &forged.1, None)]
        {
            let key = provider().key_provider.load_private_key(key.parse().unwrap().1).unwrap();
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(fleet.setup.server_ca.identity.parse().unwrap().0);
            let config = rustls::ClientConfig::builder_with_provider(provider().clone())
                .with_protocol_versions(&[version])
                .unwrap()
                .with_root_certificates(roots)
                .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                    vec![certificate.clone().into()],
                    key,
                ))));
            let socket = tokio::net::TcpStream::connect(fleet.kubelet).await.unwrap();
            let mut answer = String::new();
            if let Ok(mut tls) =
                tokio_rustls::TlsConnector::from(Arc::new(config)).connect("edge-a".try_into().unwrap(), socket).await
            {
                tls.write_all(b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n").await.ok();
                tls.read_to_string(&mut answer).await.ok();
            }
            assert_eq!(answer.split(' ').nth(1), status, "{version:?}: {answer}");
        }
    }
}

#[tokio::test]
async fn no_session_is_resumed_so_every_certificate_is_checked_anew() {
    let fleet = Fleet::new().await;
    for version in [&TLS12, &TLS13] {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(fleet.setup.server_ca.identity.parse().unwrap().0);
        let config = rustls::ClientConfig::builder_with_provider(provider().clone()).with_protocol_versions(&[version]);
        let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        for _ in 0..2 {
            let socket = tokio::net::TcpStream::connect(fleet.kubelet).await.unwrap();
            let mut tls = connector.connect("edge-a".try_into().unwrap(), socket).await.unwrap();
            assert_eq!(tls.get_ref().1.handshake_kind(), Some(rustls::HandshakeKind::Full));
            // A ticket would arrive with the answer.
            tls.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
            tls.read_to_end(&mut Vec::new()).await.unwrap();
        }
    }
}
