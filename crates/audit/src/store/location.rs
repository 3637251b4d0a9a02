//! The value of `--audit-store`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use super::StoreError;

/// Where a store is. It is not `Debug`, since it can hold a password.
pub struct Location(pub(super) Kind);

pub(super) enum Kind {
    Sqlite(PathBuf),
    Postgres { config: Box<Config>, authority: Option<PathBuf> },
}

impl FromStr for Location {
    type Err = StoreError;

    fn from_str(text: &str) -> Result<Self, StoreError> {
        match text.split_once(':') {
            Some(("sqlite", path)) if !path.is_empty() => {
                Ok(Self(Kind::Sqlite(path.strip_prefix("//").unwrap_or(path).into())))
            }
            Some(("postgres" | "postgresql", rest)) if rest.starts_with("//") => postgres(text).map(Self),
            _ => Err(StoreError::Location("must be sqlite:PATH or postgres://USER@HOST/DATABASE".into())),
        }
    }
}

/// Takes libpq's URLs. Whenever TLS is used the certificate is verified, so three of its modes are one.
fn postgres(url: &str) -> Result<Kind, StoreError> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut parameters, mut authority) = (Vec::new(), None);
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=') {
            Some(("sslrootcert", "system")) => {}
            Some(("sslrootcert", path)) => {
                authority = Some(PathBuf::from(&*percent_decode_str(path).decode_utf8_lossy()));
            }
            Some(("sslmode", "verify-ca" | "verify-full")) => parameters.push("sslmode=require"),
            _ => parameters.push(parameter),
        }
    }
    if authority.is_some() {
        parameters.insert(0, "sslmode=require");
    }
    // The parser's own message, or a host's name, could quote a piece of a password that was not escaped.
    let mut config = Config::from_str(&format!("{base}?{}", parameters.join("&")))
        .ok()
        .filter(|config| {
            url.matches('@').count() <= 1 && !query.contains('@') && !config.get_hosts().is_empty()
        })
        .ok_or_else(|| {
            let form = "postgres://USER[:PASSWORD]@HOST[:PORT]/DATABASE[?sslmode=MODE&sslrootcert=FILE]";
            StoreError::Location(format!(
                "is not a valid URL: write {form}, and percent-encode @, ? and / in the values"
            ))
        })?;
    // Otherwise whoever can interfere with the connection gets the trail and the password in clear text.
    if config.get_ssl_mode() == SslMode::Prefer && !is_on_this_machine(&config) {
        config.ssl_mode(SslMode::Require);
    }
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    Ok(Kind::Postgres { config: config.into(), authority })
}

fn is_on_this_machine(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_settings_are_read_as_libpq_writes_them() {
        for (query, mode, file) in [
            ("", SslMode::Require, None),
            ("?sslmode=disable", SslMode::Disable, None),
            ("?sslmode=verify-full&sslrootcert=system", SslMode::Require, None),
            ("?sslrootcert=/a%20b", SslMode::Require, Some("/a b".into())),
        ] {
            let Ok(Location(Kind::Postgres { config, authority })) =
                format!("postgres://u@db/audit{query}").parse()
            else {
                panic!("{query} was refused");
            };
            assert_eq!((config.get_ssl_mode(), authority), (mode, file), "{query}");
        }
    }

    #[test]
    fn only_loopback_falls_back_to_clear_text() {
        for (rest, mode) in [
            ("localhost/audit", SslMode::Prefer),
            ("127.0.0.1:5432/audit", SslMode::Prefer),
            ("[::1]/audit", SslMode::Prefer),
            ("%2Frun%2Fpostgresql/audit", SslMode::Prefer),
            ("db/audit?sslmode=prefer", SslMode::Require),
            ("localhost.example.com/audit", SslMode::Require),
            ("localhost,192.0.2.1/audit", SslMode::Require),
            ("localhost/audit?hostaddr=192.0.2.1", SslMode::Require),
        ] {
            let Ok(Location(Kind::Postgres { config, .. })) = format!("postgres://u@{rest}").parse() else {
                panic!("{rest} was refused");
            };
            assert_eq!(config.get_ssl_mode(), mode, "{rest}");
        }
    }

    #[test]
    fn a_refusal_never_quotes_the_password() {
        for text in
            ["mysql://u:hunter2@db", "postgres://u:a?hunter2@db", "postgres://u:a@hunter2@db", "sqlite:"]
        {
            let message = text.parse::<Location>().err().unwrap().to_string();
            assert!(message.contains("postgres://USER") && !message.contains("hunter2"), "{message}");
        }
    }
}
