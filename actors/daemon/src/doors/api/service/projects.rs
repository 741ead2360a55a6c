//! The project of a client on the control socket. No tool can be granted these methods, so only the
//! operator can name a folder.

use purser_wire::payload::Failure;

use super::Call;
use crate::base::config::Project;
use crate::doors::api::USAGE;
use crate::doors::api::methods::{Folder, NoProject, ProjectsEnter};
use crate::fleet::Fleet;
use crate::fleet::agent::Agent;
use crate::fleet::supervisor::{Client, OpenClient};
use crate::fleet::toolbox::{Toolbox, Tools};

/// Opens a client of `agent`, or of `only` one of its tools, with `folder` as its project.
pub(super) async fn open_client(
    fleet: &Fleet,
    agent: &Agent,
    only: Option<String>,
    folder: Option<Folder>,
) -> (OpenClient, Option<NoProject>) {
    let project = open(fleet, folder).await;
    let client = Client { agent: agent.name.clone(), only, project: project.clone().ok() };
    let needs_project = agent.plan().project_tools().any(|name| client.uses(name));
    let toolbox = Toolbox::new(Tools::clone(&agent.toolbox.get()));
    let client = fleet.supervisor().open(client, toolbox).await;
    let why = project.err().filter(|_| needs_project);
    let no_project = why.map(|why| NoProject { client: client.id, why });
    (client, no_project)
}

pub(super) async fn enter(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let ProjectsEnter { client, folder } = call.params()?;
    let project = open(fleet, folder).await;
    fleet.supervisor().enter(client, project.clone().ok()).await;
    project.map(drop).map_err(|why| Failure::new(USAGE, why))
}

/// The error says why the folder is not a project.
async fn open(fleet: &Fleet, folder: Option<Folder>) -> Result<Project, String> {
    let Folder { path, home } = folder.ok_or("the client names no folder")?;
    let opened = fleet.open_project(path.clone().into(), home.map(Into::into)).await;
    opened.map_err(|why| format!("{path:?} is not a project, since {why}"))
}
