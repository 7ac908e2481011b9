//! PEM files as people save them. No error here quotes its input, which may be a key.

use anyhow::{anyhow, bail, ensure};
use rustls::pki_types::pem::{Error, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Returns every certificate in the file, in order; never none.
pub(crate) fn certificates(bytes: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let text = with_markers_at_line_start(bytes);
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().map_err(|error| damaged(&error))?;
    ensure!(
        !found.is_empty(),
        "it has no PEM block \"BEGIN CERTIFICATE\"; give a PEM certificate saved as UTF-8 \
         (`openssl x509 -inform der -in FILE` converts a binary one)"
    );
    for (number, certificate) in (1..).zip(&found) {
        let parses = x509_parser::parse_x509_certificate(certificate).is_ok();
        ensure!(parses, "its certificate number {number} is damaged; copy the file again");
    }
    Ok(found)
}

/// Returns the first key: after a rotation k3s keeps the old one behind it.
pub(crate) fn private_key(bytes: &[u8]) -> anyhow::Result<PrivateKeyDer<'static>> {
    let text = with_markers_at_line_start(bytes);
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("4,ENCRYPTED") {
        bail!("the key is encrypted; decrypt it with `openssl pkey -in FILE -out plain.key` and give that file");
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        Error::NoItemsFound => anyhow!(
            "it has no PEM block \"BEGIN PRIVATE KEY\" (or RSA or EC PRIVATE KEY); give a PEM key saved as UTF-8 \
             (`openssl pkey -inform der -in FILE` converts a binary one)"
        ),
        error => damaged(&error),
    })
}

/// Writes a chain as PEM.
pub(crate) fn encode_certificates(chain: &[CertificateDer<'_>]) -> String {
    let blocks: Vec<_> = chain.iter().map(|der| ::pem::Pem::new("CERTIFICATE", der.to_vec())).collect();
    ::pem::encode_many_config(&blocks, ::pem::EncodeConfig::new().set_line_ending(::pem::LineEnding::LF))
}

/// The parser silently skips a block whose marker follows a BOM, an indent or another marker.
fn with_markers_at_line_start(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace("-----BEGIN ", "\n-----BEGIN ").replace("-----END ", "\n-----END ")
}

fn damaged(error: &Error) -> anyhow::Error {
    match error {
        Error::MissingSectionEnd { .. } => {
            anyhow!("a PEM block has no END line; the file is cut short, so copy it again")
        }
        _ => anyhow!("a PEM block is damaged; copy the file again"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_loses_no_certificate_however_it_was_saved() {
        let made = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
        let pem = made.cert.pem();
        let key = made.signing_key.serialize_pem();
        for one in [
            format!("\u{feff}{pem}"),
            pem.replace('\n', "\r\n"),
            pem.replace('\n', " \n    "),
            format!("Bag Attributes\n  name: é\n{pem}{key}"),
            pem.trim_end().to_owned(),
        ] {
            assert_eq!(
                certificates(one.repeat(2).as_bytes()).unwrap(),
                [made.cert.der().clone(), made.cert.der().clone()]
            );
        }
        let half_written = format!("{pem}{}", &pem[..pem.len() / 2]);
        assert!(certificates(half_written.as_bytes()).unwrap_err().to_string().contains("cut short"));
    }
}
