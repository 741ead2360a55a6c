//! `named_volumes::list` and `delete`.

use purser_wire::Scope;
use purser_wire::payload::inventory::{DeleteVolume, ListedVolume};
use purser_wire::payload::{Failure, outcome, tagged_json};

use crate::container::is_volume_name;
use crate::{Identity, Provider};

pub(crate) async fn list(provider: Provider, client: Identity, scope: Scope) {
    match provider.runtime.volumes(&client.file_name()).await {
        Ok(volumes) => volumes.into_iter().for_each(|(name, bytes)| {
            let in_use = provider.running.uses_volume(&client, &name);
            scope.respond(tagged_json(0, &ListedVolume { name, bytes, in_use }));
        }),
        Err(error) => {
            let failure = Failure::new("volume", format_args!("cannot list the volumes: {error}"));
            scope.respond(outcome::error(&failure));
        }
    }
}

pub(crate) fn delete(provider: &Provider, client: &Identity, request: &[u8], scope: Scope) {
    let Ok(DeleteVolume { name }) = serde_json::from_slice(request) else { return };
    if !is_volume_name(&name) {
        return scope.respond(outcome::error(&Failure::missing()));
    }
    let delete = || provider.runtime.delete_volume(&client.file_name(), &name);
    let Some(deleted) = provider.running.unless_volume_is_used(client, &name, delete) else {
        let text =
            format!("the volume {name} is in use; stop the agent or remove the tool that has it");
        return scope.respond(outcome::error(&Failure::new("in_use", text)));
    };
    actix::spawn(async move {
        scope.respond(match deleted.await {
            Ok(()) => {
                tracing::info!(actor = "provider", "deleted the volume {name}");
                outcome::ok(&[])
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                outcome::error(&Failure::missing())
            }
            Err(error) => {
                let text = format!("cannot delete the volume {name}: {error}");
                outcome::error(&Failure::new("volume", text))
            }
        });
    });
}
