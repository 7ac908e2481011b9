//! Certificates and their keys in `stateDir`, a file for each.
//!
//! A file is `certificates/DIGEST.json`, where the digest is the first 128 bits of the SHA-256 of the common name. It
//! holds a `Record`, with the chain and the key as PEM, and only its owner may read it. Only the `csr` issuer's
//! certificates are stored.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::pki::{Epoch, Issued, Serving, Subject};

const FORMAT_VERSION: u32 = 1;
const FOLDER: &str = "certificates";
const PARTIAL_PREFIX: &str = ".partial";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    version: u32,
    /// Seconds since 1970.
    issued_at: u64,
    epoch: Option<Epoch>,
    chain: String,
    key: String,
}

/// The folder of stored certificates.
pub struct Folder {
    folder: PathBuf,
}

impl Folder {
    /// Opens the folder, and makes it if it is missing.
    pub(crate) fn open(state_dir: &Path) -> anyhow::Result<Self> {
        let folder = state_dir.join(FOLDER);
        (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .and_then(|()| tempfile::tempfile_in(&folder))
            .with_context(|| {
            format!("cannot write to {}; set stateDir to a folder that this user may write", folder.display())
        })?;
        Ok(Self { folder })
    }

    /// Reads the certificates that a gateway has left in `state_dir`, if any, and needs no right to write there.
    pub(crate) fn import(state_dir: &Path) -> anyhow::Result<Vec<Serving>> {
        let folder = Self { folder: state_dir.join(FOLDER) };
        if folder.folder.exists() { folder.load() } else { Ok(Vec::new()) }
    }

    pub(in crate::pki) fn load(&self) -> anyhow::Result<Vec<Serving>> {
        let mut loaded = Vec::new();
        for entry in fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))? {
            let entry = entry?;
            let path = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()) {
                fs::remove_file(&path).ok();
            } else if path.extension().is_some_and(|extension| extension == "json") {
                loaded.extend(read(&path).inspect_err(|error| set_aside(&path, error)));
            }
        }
        Ok(loaded)
    }

    /// A failure costs one more request after a restart, so the certificate is served regardless.
    pub(super) async fn save(&self, serving: &Serving) {
        let subject = &serving.spec.subject;
        let record = Record {
            version: FORMAT_VERSION,
            issued_at: serving.issued_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
            epoch: serving.epoch.clone(),
            chain: crate::wire::pem::encode_certificates(&serving.key.cert),
            key: ::pem::encode(&::pem::Pem::new("PRIVATE KEY", &*serving.key_der)),
        };
        let folder = self.folder.clone();
        let path = self.path(subject);
        let written = tokio::task::spawn_blocking(move || -> io::Result<()> {
            // Temporary files are created with mode 0600.
            let mut file = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(&record)?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            Ok(())
        });
        if let Ok(Err(error)) = written.await {
            warn!("cannot keep {subject} in {}: {error}; check the disk of stateDir", self.folder.display());
        }
    }

    pub(super) async fn remove(&self, subject: &Subject) {
        tokio::fs::remove_file(self.path(subject)).await.ok();
    }

    /// A node's name can be longer than a file's.
    fn path(&self, subject: &Subject) -> PathBuf {
        self.folder.join(format!("{}.json", crate::wire::short_digest(subject.common_name().as_bytes())))
    }
}

fn read(path: &Path) -> anyhow::Result<Serving> {
    // serde's message could quote the key.
    let record: Record = serde_json::from_slice(&fs::read(path)?).ok().context("it is not a whole record")?;
    ensure!(record.version == FORMAT_VERSION, "its format, version {}, is unknown to this release", record.version);
    let issued = Issued {
        chain: crate::wire::pem::certificates(record.chain.as_bytes())?,
        key: crate::wire::pem::private_key(record.key.as_bytes())?,
        epoch: record.epoch,
    };
    let issued_at = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(record.issued_at));
    Serving::new(issued, issued_at.context("its issuedAt is no time")?)
}

fn set_aside(path: &Path, error: &anyhow::Error) {
    let aside = path.with_extension("damaged");
    fs::rename(path, &aside).ok();
    warn!("{} is damaged: {error:#}. It is set aside as {} and will be issued again", path.display(), aside.display());
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::pki::Spec;
    use crate::sim::TestCa;

    #[tokio::test]
    async fn a_record_comes_back_and_a_damaged_one_is_set_aside() {
        let state = tempfile::tempdir().unwrap();
        let store = Folder::open(state.path()).unwrap();
        let authority = TestCa::new("ca").unwrap().authority().unwrap();
        let specs = ["a", "b"]
            .map(|name| Spec { subject: Subject::Node(name.parse().unwrap()), addresses: vec![name.parse().unwrap()] });
        for spec in &specs {
            let issued = authority.sign(spec, Duration::from_hours(1)).unwrap();
            store.save(&Serving::new(issued, SystemTime::now()).unwrap()).await;
        }
        let damaged = store.path(&specs[1].subject);
        assert_eq!(fs::metadata(&damaged).unwrap().permissions().mode() & 0o777, 0o600);
        fs::write(&damaged, "{\"version\": 1, \"cha").unwrap();

        let loaded = store.load().unwrap();
        assert_eq!(loaded.iter().map(|serving| &*serving.spec).collect::<Vec<_>>(), [&specs[0]]);
        assert!(damaged.with_extension("damaged").exists() && !damaged.exists());
    }

    /// Spelled out, so that a change to `Record` or to the file's name cannot pass unnoticed.
    #[test]
    fn format_version_1_opens() {
        let state = tempfile::tempdir().unwrap();
        let store = Folder::open(state.path()).unwrap();
        let identity = TestCa::new("ca").unwrap().server("system:node:edge-a", &["192.168.1.100"]).unwrap();
        let record = serde_json::json!({
            "version": 1, "issuedAt": 1_700_000_000, "epoch": "00ff", "chain": identity.certificate, "key": identity.key,
        });
        let path = state.path().join("certificates/36597f10ac7dfaa53798d752ca314a37.json");
        fs::write(&path, record.to_string()).unwrap();
        let loaded = store.load().unwrap();
        assert_eq!(loaded[0].spec.addresses, ["192.168.1.100".parse().unwrap()]);
        assert_eq!(store.path(&loaded[0].spec.subject), path);
    }
}
