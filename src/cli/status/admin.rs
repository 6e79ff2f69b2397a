//! A running guard's admin port or socket.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::cli::http::exchange;
use crate::shell::shell_word;
use crate::text::causes;

pub enum Admin {
    Port(String),
    #[cfg(unix)]
    Socket(std::path::PathBuf),
}

impl Admin {
    pub fn at(url: Option<String>) -> Self {
        match url {
            #[cfg(unix)]
            None if let Some(path) = crate::app::socket::path() => Self::Socket(path),
            url => Self::Port(url.unwrap_or_else(|| "http://127.0.0.1:10690".into())),
        }
    }

    /// What makes another `status` ask the same guard, with a space before it.
    pub fn flag(&self) -> String {
        match self {
            Self::Port(url) => format!(" --admin {}", shell_word(url)),
            #[cfg(unix)]
            Self::Socket(_) => String::new(),
        }
    }

    pub async fn json(&self, path: &str) -> Result<Value, String> {
        let (is_ok, body) = self.get(path).await?;
        let body: Value = serde_json::from_slice(&body).map_err(|error| self.blame(error))?;
        if is_ok {
            Ok(body)
        } else {
            Err(self.blame(body["message"].as_str().unwrap_or("it refused")))
        }
    }

    /// Whether the answer was a success, and its body.
    pub async fn get(&self, path: &str) -> Result<(bool, Bytes), String> {
        let request = |host: &str| http::Request::get(path).header("host", host).body("".into());
        let asking = async {
            match self {
                Self::Port(url) => {
                    let address = url.trim_start_matches("http://").trim_end_matches('/');
                    exchange(TcpStream::connect(address).await?, request(address)?).await
                }
                #[cfg(unix)]
                Self::Socket(file) => {
                    exchange(tokio::net::UnixStream::connect(file).await?, request("localhost")?)
                        .await
                }
            }
        };
        match tokio::time::timeout(Duration::from_secs(10), asking).await {
            Ok(Ok((status, body))) => Ok((status.is_success(), body)),
            Ok(Err(error)) => Err(self.blame(causes(&*error))),
            Err(_) => Err(self.blame("no answer within 10s")),
        }
    }

    fn blame(&self, why: impl fmt::Display) -> String {
        format!(
            "{self}: {why}; give a running guard's admin port with --admin, or read a cluster's guard with --cluster"
        )
    }
}

impl fmt::Display for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(url) => url.fmt(f),
            #[cfg(unix)]
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}
