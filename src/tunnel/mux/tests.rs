use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Event {
    Open,
    Send(u64),
    Abandon(u64),
    EdgeData(u64),
    EdgeRemove(u64),
    Write,
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        1 => Just(Event::Open),
        3 => (1..7u64).prop_map(Event::Send),
        1 => (1..7u64).prop_map(Event::Abandon),
        3 => (0..7u64).prop_map(Event::EdgeData),
        1 => (0..7u64).prop_map(Event::EdgeRemove),
        5 => Just(Event::Write),
        1 => (0..1500u64).prop_map(Event::Wait),
    ]
}

/// One stream as the edge and the caller have seen it.
#[derive(Default)]
struct Seen {
    requested: bool,
    answered: bool,
    ended: bool,
    left_at: Option<Instant>,
    queued: VecDeque<Bytes>,
}

fn check_safe(message: &Message, seen: &mut Seen, now: Instant) {
    assert!(!seen.ended, "{message:?} follows a remove");
    match message.kind {
        Kind::Open => assert!(!std::mem::replace(&mut seen.requested, true) && seen.left_at.is_none()),
        Kind::Data => assert!(seen.answered && seen.queued.pop_front().as_ref() == Some(&message.payload)),
        Kind::Remove => {
            assert!(seen.answered && seen.queued.is_empty() && seen.left_at.is_some_and(|left| left + LINGER <= now));
            seen.ended = true;
        }
        Kind::Close => panic!("a stream closed the tunnel"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::testing::seeded() })]

    #[test]
    fn any_order_of_events_keeps_to_the_safe_sequences(events in vec(event(), 0..150)) {
        let mut mux = Mux::default();
        let mut streams = BTreeMap::<u64, Seen>::new();
        let mut now = Instant::now();
        let settle = [Event::Wait(2000)].into_iter().chain(std::iter::repeat_n(Event::Write, 200));
        for (step, event) in events.into_iter().chain(settle).enumerate() {
            match event {
                Event::Open => prop_assert!(streams.insert(mux.open(Bytes::new(), (), ()), Seen::default()).is_none()),
                Event::Send(id) => {
                    let data = Bytes::from(step.to_string());
                    mux.send(id, data.clone());
                    if let Some(seen) = streams.get_mut(&id).filter(|seen| seen.left_at.is_none()) {
                        seen.queued.push_back(data);
                    }
                }
                Event::Abandon(id) => {
                    mux.abandon(id, now);
                    streams.entry(id).and_modify(|seen| seen.left_at = seen.left_at.or(Some(now)));
                }
                Event::EdgeData(id) | Event::EdgeRemove(id) => {
                    let is_data = matches!(event, Event::EdgeData(_));
                    let delivered = match is_data {
                        true => mux.data_from_edge(id).map(|sink| sink.is_some()),
                        false => mux.remove_from_edge(id).map(|sink| sink.is_some()),
                    };
                    match streams.get_mut(&id) {
                        Some(seen) if seen.requested => {
                            prop_assert_eq!(delivered, Ok(!seen.ended && seen.left_at.is_none()));
                            seen.answered |= is_data;
                            seen.ended |= !is_data;
                        }
                        Some(seen) if seen.left_at.is_some() => prop_assert_eq!(delivered, Ok(false)),
                        _ => prop_assert_eq!(delivered, Err(NeverOpened(id))),
                    }
                }
                Event::Write => {
                    if let Some(message) = mux.next_message() {
                        check_safe(&message, streams.get_mut(&message.id).unwrap(), now);
                    }
                }
                Event::Wait(millis) => {
                    now += Duration::from_millis(millis);
                    mux.expire(now);
                }
            }
            prop_assert_eq!(mux.attached(), streams.values().filter(|seen| !seen.ended && seen.left_at.is_none()).count());
        }
        for seen in streams.values().filter(|seen| seen.answered && !seen.ended) {
            prop_assert!(seen.queued.is_empty() && seen.left_at.is_none(), "data or a remove was never sent");
        }
    }
}

#[test]
fn a_keystroke_does_not_wait_behind_an_upload() {
    let mut mux = Mux::default();
    let [upload, shell] = [(); 2].map(|()| mux.open(Bytes::new(), (), ()));
    while let Some(request) = mux.next_message() {
        mux.data_from_edge(request.id).unwrap();
    }
    (0..50).for_each(|_| mux.send(upload, "bulk".into()));
    mux.send(shell, "k".into());
    assert_eq!([(); 3].map(|()| mux.next_message().unwrap().id), [upload, shell, upload]);
}

#[test]
fn streams_that_the_edge_never_answers_do_not_pile_up() {
    let mut mux = Mux::default();
    for _ in 0..3 * MAX_ABANDONED {
        let id = mux.open(Bytes::new(), (), ());
        mux.next_message();
        mux.abandon(id, Instant::now());
    }
    assert_eq!(mux.streams.len(), MAX_ABANDONED);
}

#[test]
fn an_abandoned_stream_keeps_its_slot_until_the_edge_ends_it_or_takes_too_long() {
    let mut mux = Mux::default();
    let slot = Rc::new(());
    let began = Instant::now();
    let [confirmed, unconfirmed, stuck, _unanswered] = [(); 4].map(|()| mux.open(Bytes::new(), (), slot.clone()));
    while let Some(request) = mux.next_message() {
        mux.abandon(request.id, began);
    }
    for id in [confirmed, unconfirmed, stuck] {
        mux.data_from_edge(id).unwrap();
    }
    mux.mark_stuck(stuck);
    let held_after = |mux: &mut Mux<_, _>, time| {
        mux.expire(began + time);
        while mux.next_message().is_some() {}
        Rc::strong_count(&slot) - 1
    };
    assert_eq!(held_after(&mut mux, LINGER), 4);
    mux.remove_from_edge(confirmed).unwrap();
    assert_eq!(held_after(&mut mux, LINGER), 3);
    assert_eq!(held_after(&mut mux, LINGER + UNLIKELY_CONFIRMATION), 2);
    assert_eq!(held_after(&mut mux, LINGER + CONFIRMATION), 0);
}
