use actix::prelude::*;
use purser_wire::payload::secret::Values;
use tokio::sync::mpsc;

use super::*;
use crate::base::store::Tables;

struct Inbox(mpsc::UnboundedSender<LeaseEvent>);

impl Actor for Inbox {
    type Context = Context<Self>;
}

impl Handler<Notice> for Inbox {
    type Result = ();

    fn handle(&mut self, Notice(_, event): Notice, _: &mut Context<Self>) {
        self.0.send(event).ok();
    }
}

fn login(text: &str) -> Values {
    Values::from([("LOGIN".to_owned(), Secret::from_text(text))])
}

#[actix_rt::test]
async fn a_write_back_that_the_disk_refuses_keeps_its_lock_and_is_retried() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::start(Tables::open(folder.path(), &folder.path().join("key")).unwrap());
    let vault = Vault::start(Ledger::default(), store.clone());
    let key: VaultKey = "login".parse().unwrap();
    vault.edit(key.clone(), Edit::Add(Secret::from_text("old"))).await.unwrap();
    let claim = |name: &str| {
        let (inbox, events) = mpsc::unbounded_channel();
        let want = SecretRequest { name: "LOGIN".into(), key: key.clone(), mode: Mode::Rotating };
        (
            vault.claim(Holder::Tool(name.into()), vec![want], Inbox(inbox).start().recipient()),
            events,
        )
    };
    let ((first, mut of_first), (_second, mut events)) = (claim("first"), claim("second"));
    assert!(matches!(events.recv().await, Some(LeaseEvent::Waiting(_))));

    assert_eq!(of_first.recv().await, Some(LeaseEvent::Granted(login("old"))));

    store.run(|tables| tables.refuse_writes(true)).await;
    first.write_back(login("new"));
    drop(first);
    let edit = vault.edit(key.clone(), Edit::Add(Secret::from_text("other"))).await;
    assert!(matches!(edit, Err(EditError::Stalled)), "{edit:?}");
    assert_eq!(vault.list().await[0].slots[0].holder.as_deref(), Some("tool first"));

    store.run(|tables| tables.refuse_writes(false)).await;
    assert!(matches!(events.recv().await, Some(LeaseEvent::Stalled(Some(_)))));
    while events.recv().await.unwrap() != LeaseEvent::Granted(login("new")) {}
    let stored = store.run(|tables| tables.current_secrets()).await.unwrap();
    assert_eq!(stored[0].1.secret, Secret::from_text("new"));
}
