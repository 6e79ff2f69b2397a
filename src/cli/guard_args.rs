//! The flags that say which guard's record a command means.

use kube::Client;

use crate::audit::store::GuardId;
use crate::operations::guards;
use crate::shell::shell_word;

#[derive(clap::Args)]
pub struct GuardArgs {
    /// The guard's cluster.name [default: that of the guard in the cluster, or webhook-guard]
    #[arg(long, value_name = "NAME")]
    pub guard: Option<String>,
    /// Its namespace [default: that of the guard in the cluster, or kube-system]
    #[arg(short, long, value_name = "NAMESPACE")]
    pub namespace: Option<String>,
}

impl GuardArgs {
    /// As they were given, each with a space before it.
    pub fn flags(&self) -> String {
        let given = [("--guard", &self.guard), ("--namespace", &self.namespace)].into_iter();
        given
            .filter_map(|(flag, value)| Some(format!(" {flag}={}", shell_word(value.as_ref()?))))
            .collect()
    }

    pub async fn resolve(&self, client: &Client) -> Result<GuardId, String> {
        guards::resolve(client, self.guard.as_deref(), self.namespace.as_deref()).await
    }
}
