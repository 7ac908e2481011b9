//! tokio-rustls is the client, over pipes of several sizes, so that records arrive in pieces and writes block.

use std::io::ErrorKind;
use std::sync::Arc;

use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_rustls::{TlsConnector, client};

use super::{ClientHello, TlsStream};
use crate::pki::{HTTP_1, certified_key, provider, server_config};
use crate::sim::TestCa;

async fn connect(
    version: &'static SupportedProtocolVersion,
    pipe: usize,
) -> (client::TlsStream<DuplexStream>, TlsStream<DuplexStream>) {
    let ca = TestCa::new("ca").unwrap();
    let (chain, key) = ca.server("a", &["a"]).unwrap().parse().unwrap();
    let serving = server_config(certified_key(chain, key).unwrap().into(), &[HTTP_1]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca.identity.parse().unwrap().0);
    let builder = ClientConfig::builder_with_provider(provider().clone()).with_protocol_versions(&[version]).unwrap();
    let (chain, key) = ca.client("caller").unwrap().parse().unwrap();
    let mut dialling = builder.with_root_certificates(roots).with_client_auth_cert(chain, key).unwrap();
    // Small records also split each handshake message.
    dialling.max_fragment_size = (pipe < 100).then_some(64);
    let (near, far) = duplex(pipe);
    let accepting = async {
        let hello = ClientHello::read(far).await.unwrap();
        assert_eq!(hello.server_name.as_deref(), Some("a"));
        hello.accept(serving).await.map_err(|(error, _)| error).unwrap()
    };
    let connecting = TlsConnector::from(Arc::new(dialling)).connect("a".try_into().unwrap(), near);
    let (client, server) = tokio::join!(connecting, accepting);
    (client.unwrap(), server)
}

#[tokio::test]
async fn bytes_cross_whole_in_any_pieces_and_leave_no_buffer() {
    let sent: Vec<u8> = (0..50_000u32).flat_map(u32::to_be_bytes).collect();
    for (version, pipe) in [(&TLS13, 7), (&TLS13, 1 << 20), (&TLS12, 7), (&TLS12, 5000)] {
        let (mut client, mut server) = connect(version, pipe).await;
        assert_eq!(server.session().peer_certificates().unwrap().len(), 1);
        let asking = async {
            client.get_mut().1.refresh_traffic_keys().ok();
            client.write_all(&sent).await.unwrap();
            client.shutdown().await.unwrap();
            let mut echo = Vec::new();
            client.read_to_end(&mut echo).await.unwrap();
            echo
        };
        // The answer follows the client's close, which must not end our own direction.
        let answering = async {
            let mut received = Vec::new();
            server.read_to_end(&mut received).await.unwrap();
            let (head, tail) = received.split_at(9);
            server.write_all_buf(&mut bytes::Buf::chain(head, tail)).await.unwrap();
            server.shutdown().await.unwrap();
        };
        assert!(tokio::join!(asking, answering).0 == sent);
        assert_eq!(server.records.buffer_capacity(), 0);
    }
}

#[tokio::test]
async fn a_cut_or_a_forged_record_is_an_error_behind_the_good_data() {
    let forged = [&[23, 3, 3, 0, 32][..], &[0; 32]].concat();
    for (ending, kind) in [(&[][..], ErrorKind::UnexpectedEof), (&forged, ErrorKind::InvalidData)] {
        let (mut client, mut server) = connect(&TLS13, 5000).await;
        client.write_all(b"good").await.unwrap();
        client.get_mut().0.write_all(ending).await.unwrap();
        client.get_mut().0.shutdown().await.unwrap();
        let mut received = Vec::new();
        assert_eq!(server.read_to_end(&mut received).await.unwrap_err().kind(), kind);
        assert_eq!(received, b"good");
        assert_eq!(server.read_u8().await.unwrap_err().kind(), kind);
        if kind == ErrorKind::InvalidData {
            assert!(client.read_u8().await.unwrap_err().to_string().contains("BadRecordMac"));
        }
    }
}

#[tokio::test]
async fn a_handshake_message_in_endless_scraps_is_refused() {
    let (mut client, far) = duplex(1 << 20);
    client.write_all(&[22, 3, 3, 0, 4, 1, 0, 0xff, 0]).await.unwrap();
    client.write_all(&[22, 3, 3, 0, 1, 0].repeat(20_000)).await.unwrap();
    assert_eq!(ClientHello::read(far).await.err().unwrap().kind(), ErrorKind::InvalidData);
}
