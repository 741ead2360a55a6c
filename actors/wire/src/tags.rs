//! The tags (first bytes) of the requests that open scopes and channels.
//!
//! The protocol numbers channels by their position in a list. The list depends on the scope, on the
//! side that opens the channel, and on the kind of container. Purser's extensions start at 128, and
//! each has the same tag wherever it appears.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::payload::{Kind, fuse, tagged};

/// Tags of the requests that open a scope on a provider.
pub mod provider {
    /// `containers::agents::run`.
    pub const AGENTS_RUN: u8 = 0;
    /// `containers::tools::run`.
    pub const TOOLS_RUN: u8 = 1;
    /// `containers::fuse_serve`.
    pub const FUSE_SERVE: u8 = 2;
    /// `info`.
    pub const INFO: u8 = 20;
    /// `capacity`.
    pub const CAPACITY: u8 = 21;
    /// Extension: `containers::tools::list`. See [`crate::payload::inventory::ListedTool`].
    pub const TOOLS_LIST: u8 = 128;
    /// Extension: `containers::tools::connect`. See [`crate::payload::inventory::Connect`].
    pub const TOOLS_CONNECT: u8 = 129;
    /// Extension: gets an image and names its digest. See [`crate::payload::image::Resolve`].
    pub const IMAGES_RESOLVE: u8 = 130;
    /// Extension: `named_volumes::list`. See [`crate::payload::inventory::ListedVolume`].
    pub const VOLUMES_LIST: u8 = 131;
    /// Extension: `named_volumes::delete`. See [`crate::payload::inventory::DeleteVolume`].
    pub const VOLUMES_DELETE: u8 = 132;
    /// Extension: `images::export`. The request is an [`Image`](crate::payload::image::Image), and
    /// the scope answers [`Tags::export`](super::Tags::export) about that image alone.
    pub const IMAGES_EXPORT: u8 = 133;
    /// Extension: like [`IMAGES_RESOLVE`], but asks the registry again for the digest of a tag.
    pub const IMAGES_PULL: u8 = 135;
    /// Extension: `stored_images::list`. See [`crate::payload::inventory::ListedImage`].
    pub const IMAGES_LIST: u8 = 136;
    /// Extension: `stored_images::prune`. See [`crate::payload::inventory::Pruned`].
    pub const IMAGES_PRUNE: u8 = 137;
    /// Extension: `containers::memory`. The answer is `[0]` and an object that maps the id of each
    /// of the client's runs to its bytes in use. Runs that cannot be measured are left out.
    pub const MEMORY: u8 = 138;
    /// Extension: `images::versions`. See [`crate::payload::image::Versions`].
    pub const IMAGES_VERSIONS: u8 = 153;
    /// Extension: `images::revert`. See [`crate::payload::image::Revert`].
    pub const IMAGES_REVERT: u8 = 154;
    /// Extension: `stored_images::collect`. See [`crate::payload::inventory::Collect`].
    pub const IMAGES_COLLECT: u8 = 165;
}

/// Tags of the channels of an egress scope. A bare finish is a refusal.
pub mod egress {
    /// The proxy opens it with a [`Lookup`](crate::payload::egress::Lookup), and gets the four
    /// bytes of an IPv4 address.
    pub const LOOKUP: u8 = 138;
    /// The proxy opens it with a [`Dial`](crate::payload::egress::Dial). The first answer is empty
    /// and means that the connection is made. Later answers are the bytes from the remote host.
    pub const DIAL: u8 = 139;
    /// The provider opens it with a dial's id. The answers are the bytes that the program sends.
    pub const UPLOAD: u8 = 140;
    /// The proxy opens it with the two bytes of a loopback port that has refused a connection, for
    /// the provider's log.
    pub const REFUSED: u8 = 146;
    /// The proxy opens it with a [`RecordLookup`](crate::payload::egress::RecordLookup), and gets a
    /// DNS message with only a response code and uncompressed answers.
    pub const RECORDS: u8 = 147;
    /// The proxy opens it with the two bytes of the redirect's port or the database's, to have the
    /// provider listen there. The first answer is empty and means that the provider is listening.
    /// Each later one announces a database connection.
    pub const LISTEN: u8 = 174;
}

/// Tags of the requests that open a scope on a proxy.
pub mod proxy {
    /// Extension: the scope of the [`egress`](super::egress) channels. It is opened before the
    /// begin, since a program may dial while it starts.
    pub const EGRESS: u8 = 138;
    /// `agents::begin`.
    pub const AGENTS_BEGIN: u8 = 0;
    /// `tools::begin`.
    pub const TOOLS_BEGIN: u8 = 1;
    /// `fuse::mount`.
    pub const FUSE_MOUNT: u8 = 2;
    /// `filesystem::fuse_serve`.
    pub const FUSE_SERVE: u8 = 6;
}

/// An MCP request that counts as activity, from its request to its answer. The first four have
/// channels of their own; the others are extensions, which take [`Channel::Dialogue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exchange {
    ListTools,
    ListResources,
    CallTool,
    ReadResource,
    ListTemplates,
    ListPrompts,
    GetPrompt,
    Complete,
    /// The server's `{"capabilities"?,"instructions"?}`.
    Describe,
    /// `resources/subscribe`, for a tool. The updates come among its notifications.
    Subscribe,
    Unsubscribe,
    /// A subscription to `{"uri"}`, sent to the daemon, that lasts until it is cancelled. The
    /// caller gets an acknowledgement and then the updates.
    Watch,
    GetTask,
    UpdateTask,
    CancelTask,
    TaskResult,
    ListTasks,
}

impl Exchange {
    pub fn method(self) -> &'static str {
        match self {
            Self::ListTools => "tools/list",
            Self::ListResources => "resources/list",
            Self::CallTool => "tools/call",
            Self::ReadResource => "resources/read",
            Self::ListTemplates => "resources/templates/list",
            Self::ListPrompts => "prompts/list",
            Self::GetPrompt => "prompts/get",
            Self::Complete => "completion/complete",
            Self::Describe => "server/discover",
            Self::Subscribe => "resources/subscribe",
            Self::Unsubscribe => "resources/unsubscribe",
            Self::Watch => "subscriptions/listen",
            Self::GetTask => "tasks/get",
            Self::UpdateTask => "tasks/update",
            Self::CancelTask => "tasks/cancel",
            Self::TaskResult => "tasks/result",
            Self::ListTasks => "tasks/list",
        }
    }

    /// Whether this is one of the four requests that have a channel of their own.
    pub fn has_channel(self) -> bool {
        matches!(self, Self::ListTools | Self::ListResources | Self::CallTool | Self::ReadResource)
    }

    pub fn is_listing(self) -> bool {
        matches!(
            self,
            Self::ListTools | Self::ListResources | Self::ListTemplates | Self::ListPrompts
        )
    }

    pub fn is_about_tasks(self) -> bool {
        use self::Exchange::*;
        matches!(self, GetTask | UpdateTask | CancelTask | TaskResult | ListTasks)
    }

    /// The exchange for a method whose requests are relayed unchanged. `None` for other methods.
    pub fn of_method(method: &str) -> Option<Self> {
        use self::Exchange::*;
        [
            CallTool,
            ListTools,
            ReadResource,
            ListResources,
            ListTemplates,
            ListPrompts,
            GetPrompt,
            Complete,
            GetTask,
            UpdateTask,
            CancelTask,
            TaskResult,
            ListTasks,
        ]
        .into_iter()
        .find(|exchange| exchange.method() == method)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// Ends the run. The scope's finish answers it.
    Stop,
    /// One half of a database connection.
    Postgres,
    /// The image's `/DIVERGE.md`.
    Info,
    /// One half of a daemon connection.
    Daemon,
    Enqueue,
    /// Withdraws messages that still wait.
    Dequeue,
    /// An MCP request.
    Exchange(Exchange),
    /// The stream of an MCP server's notifications. It does not count as activity.
    Notifications,
    /// The feed of the secrets' values.
    Secrets,
    OciManifest,
    OciBlob,
    /// Asks the client whether it holds an image.
    OciHas,
    Registration,
    /// A FUSE ask, by the tag that it has on a mount or serve scope: one of the nine, or the
    /// extension [`fuse::EXTENDED`], which carries an [`Op`](fuse::op::Op).
    Fuse(u8),
    /// Extension: the program's output with secrets masked, one `[0]line` of UTF-8 for each answer.
    /// It is served from Begun on, and starts with the last lines printed before it was opened.
    Output,
    /// Extension: the provider's [`Status`](crate::payload::run::Status) reports, as `[0]J` each.
    /// Served from the request on.
    Status,
    /// Extension: returns rotating values without an Inactive.
    ///
    /// A proxy opens it when a value changes after a feed. The request is the changed `V`, and gets
    /// a bare finish. A client opens it with an empty request before a stop (a *last checkpoint*),
    /// and gets `[0]V` or `[1]E` once the proxy has ended the program.
    Checkpoint,
    /// Extension: an MCP request of any [`Exchange`]. Like the protocol's four, it waits for the
    /// feed and counts as activity. The server's notifications and requests to the caller may come
    /// before its answer.
    Dialogue,
    /// Extension: the caller's response to a request that the server made in a [`Self::Dialogue`].
    /// It gets a bare finish.
    Response,
    /// Extension: ends an idle tool's program, which the next exchange starts again. The answer is
    /// `[0]` once the program has exited, or a bare finish if the proxy leaves it running.
    Sleep,
    /// Extension: a proxy opens it with an empty request, before the Inactive or the answer to a
    /// last checkpoint, if the program may have been refreshing a token when it was frozen or
    /// killed. It gets a bare finish.
    ///
    /// Between activities, it means that more of a network reply has arrived for the frozen program.
    Unsettled,
    /// Extension: reads the file of a secret that [is a copy](crate::payload::adapter::SecretSpec).
    /// The request is the secret's name. The answer is `[0]` and the file's text, or a bare finish.
    CopyFile,
    /// Extension: as [`Self::Dequeue`], and also ends the processes of a stock agent's message that
    /// has begun. The answer is `[0]` once the message is withdrawn or its loop has ended.
    Interrupt,
    /// Extension: runs an operator's [command](crate::payload::exec::Exec) at once, and answers with
    /// its [output](crate::payload::exec::Output). Cancelling the channel ends the command.
    Exec,
    /// Extension: a piece of an exec's [input](crate::payload::exec::Input). It gets a bare finish
    /// once the command has it.
    ExecInput,
    /// Extension: work that only keeps an activity open for the exec with this id. The answer `[0]`
    /// means that the hold has begun. The channel is finished once it has been cancelled and the
    /// exec's command has ended.
    Hold,
    /// Extension: one half of a connection to a host of a brokered secret. The provider opens its
    /// half with a [`Handover`](crate::payload::broker::Handover), and the client opens its half
    /// with the id.
    Broker,
    /// Extension: a browser's [`Redirect`](crate::payload::redirect::Redirect), for a program that
    /// listens on its container's loopback. The answer is `[0]` and the HTTP status, or `[1]E`.
    Redirect,
    /// A tag that the protocol assigns and Purser does not serve.
    Unserved,
}

use Channel::*;

const LIST_TOOLS: Channel = Channel::Exchange(Exchange::ListTools);
const LIST_RESOURCES: Channel = Channel::Exchange(Exchange::ListResources);
const CALL_TOOL: Channel = Channel::Exchange(Exchange::CallTool);
const READ_RESOURCE: Channel = Channel::Exchange(Exchange::ReadResource);

/// Tags 128 and 129 are those of [`Signal`](crate::Signal).
const FIRST_EXTENSION: u8 = 130;

/// The channels that one side may open on one kind of scope.
#[derive(Clone, Copy, Debug)]
pub struct Tags {
    protocol: &'static [Channel],
    /// `Unserved` holds the place of an extension that this side may not open.
    extensions: &'static [Channel],
}

/// The extensions that a side may open wherever it may open the protocol's MCP channels.
const WITH_MCP: [(u8, Channel); 2] = [(134, Dialogue), (135, Response)];

/// Opened only towards a tool, by the side that feeds it.
const SLEEP: (u8, Channel) = (141, Sleep);
const REDIRECT: (u8, Channel) = (155, Redirect);

/// Opened by the side that feeds the container its secrets.
const COPY_FILE: (u8, Channel) = (162, CopyFile);

/// Opened only towards the daemon.
const UNSETTLED: (u8, Channel) = (142, Unsettled);

/// Opened only towards an agent.
const INTERRUPT: (u8, Channel) = (161, Interrupt);

/// Opened towards any container, by the side that feeds it.
const EXEC: [(u8, Channel); 3] = [(157, Exec), (158, ExecInput), (159, Hold)];
/// Opened only on a run, by either side.
const BROKER: (u8, Channel) = (143, Broker);

#[rustfmt::skip]
impl Tags {
    /// What the client opens on a run.
    pub fn run_client(kind: Kind) -> Self {
        let protocol: &[Channel] = match kind {
            Kind::Agent => &[
                Stop, Unserved, Unserved, Unserved, Unserved, Postgres, Info,
                Enqueue, Dequeue,
                Unserved, Secrets,
            ],
            Kind::Tool => &[
                Stop, Unserved, Unserved, Unserved, Unserved, Postgres, Info, Daemon,
                LIST_TOOLS, LIST_RESOURCES, CALL_TOOL, READ_RESOURCE, Notifications,
                Unserved, Secrets,
            ],
        };
        Self { protocol, extensions: &[Output, Status, Checkpoint] }
    }

    /// What the provider opens on a run.
    pub fn run_provider(kind: Kind) -> Self {
        let protocol: &[Channel] = match kind {
            Kind::Agent => &[
                OciManifest, OciBlob, OciHas, Registration, Unserved, Postgres,
                LIST_TOOLS, LIST_RESOURCES, CALL_TOOL, READ_RESOURCE, Notifications,
                Fuse(0), Fuse(1), Fuse(2), Fuse(3), Fuse(4), Fuse(5), Fuse(6), Fuse(7), Fuse(8),
            ],
            Kind::Tool => &[
                OciManifest, OciBlob, OciHas, Unserved, Postgres, Daemon,
                Fuse(0), Fuse(1), Fuse(2), Fuse(3), Fuse(4), Fuse(5), Fuse(6), Fuse(7), Fuse(8),
                Registration,
            ],
        };
        Self { protocol, extensions: &[Unserved, Unserved, Checkpoint, Fuse(fuse::EXTENDED)] }
    }

    /// What the client opens on a connect. Its stop ends the connect, and not the container.
    pub fn connect() -> Self {
        let protocol = &[Stop, LIST_TOOLS, LIST_RESOURCES, CALL_TOOL, READ_RESOURCE, Notifications];
        Self { protocol, extensions: &[] }
    }

    /// What the client opens on an export: the first three channels of [`Self::run_provider`].
    pub fn export() -> Self {
        Self { protocol: &[OciManifest, OciBlob, OciHas], extensions: &[] }
    }

    /// What the provider opens on a begin.
    pub fn begin_provider(kind: Kind) -> Self {
        let protocol: &[Channel] = match kind {
            Kind::Agent => &[Postgres, Info, Enqueue, Dequeue, Secrets],
            Kind::Tool => &[
                Postgres, Info, Daemon,
                LIST_TOOLS, LIST_RESOURCES, CALL_TOOL, READ_RESOURCE, Notifications,
                Secrets,
            ],
        };
        Self { protocol, extensions: &[Output, Unserved, Checkpoint] }
    }

    /// What the proxy opens on a begin.
    pub fn begin_proxy(kind: Kind) -> Self {
        let protocol: &[Channel] = match kind {
            Kind::Agent => &[Postgres, LIST_TOOLS, LIST_RESOURCES, CALL_TOOL, READ_RESOURCE, Notifications],
            Kind::Tool => &[Postgres, Daemon],
        };
        Self { protocol, extensions: &[Unserved, Unserved, Checkpoint] }
    }
}

impl Tags {
    /// The channel's tag, if this side may open it here.
    pub fn tag(self, channel: Channel) -> Option<u8> {
        let place = |list: &[Channel], first| {
            (first..).zip(list).find(|(_, c)| **c == channel).map(|(tag, _)| tag)
        };
        place(self.protocol, 0)
            .or_else(|| place(self.extensions, FIRST_EXTENSION))
            .or_else(|| self.numbered().find(|(_, c)| *c == channel).map(|(tag, _)| tag))
            .filter(|_| channel != Unserved)
    }

    /// A channel request. A channel that this side may not open here yields the empty request,
    /// which every peer answers with a bare finish.
    pub fn request(self, channel: Channel, body: &[u8]) -> Bytes {
        self.tag(channel).map(|tag| tagged(tag, body)).unwrap_or_default()
    }

    /// Splits a channel request into its channel and its body. `None` if the tag is not served
    /// here.
    pub fn split(self, request: &Bytes) -> Option<(Channel, Bytes)> {
        let tag = *request.first()?;
        let channel = match tag.checked_sub(FIRST_EXTENSION) {
            Some(place) => self.extensions.get(usize::from(place)),
            None => self.protocol.get(usize::from(tag)),
        };
        channel
            .copied()
            .filter(|channel| *channel != Unserved)
            .or_else(|| self.numbered().find(|(t, _)| *t == tag).map(|(_, channel)| channel))
            .map(|channel| (channel, request.slice(1..)))
    }

    /// The extensions whose tags do not follow from a place in a list.
    fn numbered(self) -> impl Iterator<Item = (u8, Channel)> {
        let has = move |channel| self.protocol.contains(&channel);
        let goes_to_daemon = self.extensions.contains(&Checkpoint) && !has(Secrets);
        WITH_MCP
            .into_iter()
            .chain(has(Secrets).then_some(SLEEP))
            .chain(has(Secrets).then_some(REDIRECT))
            .filter(move |_| has(Notifications))
            .chain(EXEC.into_iter().filter(move |_| has(Secrets)))
            .chain(has(Secrets).then_some(COPY_FILE))
            .chain(has(Enqueue).then_some(INTERRUPT))
            .chain(goes_to_daemon.then_some(UNSETTLED))
            .chain((self.extensions.contains(&Status) || has(Registration)).then_some(BROKER))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registration_is_tag_3_on_an_agents_run_and_tag_15_on_a_tools() {
        assert_eq!(Tags::run_provider(Kind::Agent).tag(Registration), Some(3));
        assert_eq!(Tags::run_provider(Kind::Tool).tag(Registration), Some(15));
    }

    #[test]
    fn the_feed_is_the_last_channel_of_each_list() {
        let tags = [Tags::run_client, Tags::begin_provider]
            .map(|tags| [Kind::Agent, Kind::Tool].map(|kind| tags(kind).tag(Secrets)));
        assert_eq!(tags, [[Some(10), Some(14)], [Some(4), Some(8)]]);
    }

    #[test]
    fn a_tools_proxy_has_no_mcp_channel_to_open() {
        assert_eq!(Tags::begin_proxy(Kind::Tool).request(CALL_TOOL, b"{}"), Bytes::new());
        assert_eq!(Tags::begin_proxy(Kind::Tool).tag(Dialogue), None);
    }

    #[test]
    fn every_tag_that_splits_is_the_tag_of_its_channel() {
        for tags in [Tags::run_client, Tags::run_provider, Tags::begin_provider, Tags::begin_proxy]
        {
            for (kind, tag) in
                [Kind::Agent, Kind::Tool].into_iter().flat_map(|k| (0..=255).map(move |t| (k, t)))
            {
                if let Some((channel, body)) = tags(kind).split(&tagged(tag, b"body")) {
                    assert_eq!(tags(kind).request(channel, &body), tagged(tag, b"body"));
                }
            }
        }
    }
}
