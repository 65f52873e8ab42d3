use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A private CA, and one certificate from it that serves for both servers and clients.
pub struct Certificates {
    pub ca: String,
    pub certificate: String,
    pub key: String,
    folder: TempDir,
}

impl Certificates {
    pub fn generate() -> Self {
        Self::for_names(&["localhost", "127.0.0.1"])
    }

    pub fn for_names(names: &[&str]) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "Weir test CA");
        let issuer = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string()))).unwrap();
        let made = Self {
            ca: issuer.pem(),
            certificate: leaf.signed_by(&key, &issuer).unwrap().pem(),
            key: key.serialize_pem(),
            folder: tempfile::tempdir().unwrap(),
        };
        for (name, text) in [("ca.pem", &made.ca), ("cert.pem", &made.certificate), ("key.pem", &made.key)] {
            fs::write(made.path(name), text).unwrap();
        }
        made
    }

    /// `ca.pem`, `cert.pem` or `key.pem`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Lines that make a Redis speak only TLS on `port`, and demand a client certificate.
    pub fn redis_config(&self, port: u16) -> String {
        let dir = self.folder.path().display();
        format!(
            "port 0\ntls-port {port}\ntls-ca-cert-file {dir}/ca.pem\ntls-cert-file {dir}/cert.pem\n\
             tls-key-file {dir}/key.pem\ntls-cluster yes\ntls-replication yes\n"
        )
    }
}
