//! A seeded simulation of three gateways and one node, with failed and late writes, late watches, kills, silent moves
//! and clones. Time runs in ticks of 100 ms.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;

use super::*;
use crate::nodes::{PodState, Replica, Source};

const SEEDS: u64 = 600;
const FAULTS_UNTIL: u32 = 900;
/// Within this time of the last fault's end, the Node names a gateway with a live tunnel, and requests reach that.
const SETTLES_IN: u32 = 150;
/// A clone's gateway waits longer before it asks again, so it takes longer to replace a machine that has gone.
const CLONE_SETTLES_IN: u32 = 450;
const END: u32 = 2000;
const REDIAL: u32 = 20;
const PING_WAIT: u32 = 30;
const SILENCE: u32 = 250;
const WRITE_TIMEOUT: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Flaw {
    SettlesLate,
    /// A request was sent into a dead tunnel well after the Node had named the gateway with the live one.
    DeadTunnel,
    /// A request reached a second machine, while the first one's gateway had its tunnel and was in touch.
    WrongMachine,
    FalseReport,
    CloneNotReported,
}

#[derive(Clone, Copy, PartialEq)]
enum Rules {
    Current,
    /// Unconditional writes, a contest that is noted before its write, and a tunnel that always serves.
    OfRelease020,
}

#[derive(Clone, Copy, PartialEq)]
enum Asker {
    Request,
    Publisher,
}

/// What the API server stores.
#[derive(Clone, Copy, PartialEq)]
struct Stored {
    version: u32,
    holder: Option<Holder>,
    ready: [bool; 3],
}

struct Session {
    machine: usize,
    /// When it died without a word.
    died: Option<u32>,
    memory: Memory,
    contested: Option<u32>,
}

#[derive(Clone, Copy)]
enum Busy {
    Ping { ends: u32 },
    Write { ends: u32, holder: Holder, accepted: bool },
    Pause { ends: u32 },
}

struct Gateway {
    down_until: u32,
    session: Option<Session>,
    lost: u32,
    view: Stored,
    events: VecDeque<(u32, Stored)>,
    watch_late_until: u32,
    writes_fail_until: u32,
    writes_late_until: u32,
    busy: Option<Busy>,
    /// What an earlier tunnel's step must not tell the present one.
    is_busy_for_another: bool,
}

struct Write {
    lands: u32,
    by: usize,
    on_version: u32,
    holder: Holder,
}

struct World {
    rules: Rules,
    rng: Rng,
    start: Instant,
    tick: u32,
    stored: Stored,
    gateways: [Gateway; 3],
    writes: Vec<Write>,
    /// When each machine dials next, if it has no tunnel.
    dials: Vec<Option<u32>>,
    /// The gateway whose live tunnel the Node names, once every watch has shown that.
    rightful: Option<(usize, usize)>,
    quiet_from: u32,
    clones_apart_for: u32,
    has_reported: bool,
    flaws: BTreeSet<Flaw>,
}

fn ip(gateway: usize) -> IpAddr {
    [10, 0, 0, u8::try_from(gateway).unwrap()].into()
}

fn gateway_at(address: IpAddr) -> usize {
    (0..3).find(|gateway| ip(*gateway) == address).unwrap()
}

impl World {
    fn run(rules: Rules, seed: u64) -> BTreeSet<Flaw> {
        let stored = Stored { version: 0, holder: None, ready: [true; 3] };
        let gateway = |_| Gateway {
            down_until: 0,
            session: None,
            lost: 0,
            view: stored,
            events: VecDeque::new(),
            watch_late_until: 0,
            writes_fail_until: 0,
            writes_late_until: 0,
            busy: None,
            is_busy_for_another: false,
        };
        let mut rng = Rng::with_seed(seed);
        let clone = seed.is_multiple_of(3).then(|| Some(rng.u32(..FAULTS_UNTIL)));
        let mut world = Self {
            rules,
            rng,
            start: Instant::now(),
            tick: 0,
            stored,
            gateways: std::array::from_fn(gateway),
            writes: Vec::new(),
            dials: [Some(0)].into_iter().chain(clone).collect(),
            rightful: None,
            quiet_from: 0,
            clones_apart_for: 0,
            has_reported: false,
            flaws: BTreeSet::new(),
        };
        for tick in 0..END {
            world.tick = tick;
            world.cause_a_fault();
            world.move_edges();
            world.serve_api();
            (0..3).for_each(|gateway| world.work(gateway));
            world.check();
        }
        world.flaws
    }

    fn cause_a_fault(&mut self) {
        if self.tick >= FAULTS_UNTIL || self.rng.u32(..40) > 0 {
            return;
        }
        let (target, until) = (self.rng.usize(..3), self.tick + self.rng.u32(10..150));
        self.quiet_from = self.quiet_from.max(until);
        let gateway = &mut self.gateways[target];
        match self.rng.u32(..8) {
            0 => gateway.watch_late_until = until,
            1 => gateway.writes_fail_until = until,
            2 => gateway.writes_late_until = until,
            // etcd stalls.
            3 => self.gateways.iter_mut().for_each(|gateway| gateway.writes_late_until = until),
            4 => {
                (gateway.down_until, gateway.busy) = (until, None);
                self.end_session(target);
            }
            5 => self.end_session(target),
            _ => {
                if let Some(session) = gateway.session.as_mut().filter(|session| session.died.is_none()) {
                    session.died = Some(self.tick);
                    self.dials[session.machine] = Some(self.tick + REDIAL);
                }
            }
        }
    }

    fn end_session(&mut self, gateway: usize) {
        let gateway = &mut self.gateways[gateway];
        let Some(session) = gateway.session.take() else { return };
        (gateway.lost, gateway.is_busy_for_another) = (self.tick, true);
        if session.died.is_none() {
            self.dials[session.machine] = Some(self.tick + REDIAL);
        }
    }

    /// Within one gateway, a tunnel that answers stays.
    fn move_edges(&mut self) {
        for gateway in 0..3 {
            let died = self.gateways[gateway].session.as_ref().and_then(|session| session.died);
            if died.is_some_and(|died| self.tick >= died + SILENCE) {
                self.end_session(gateway);
            }
        }
        for machine in 0..self.dials.len() {
            if self.dials[machine].is_none_or(|dials| self.tick < dials) {
                continue;
            }
            let target = self.rng.usize(..3);
            if self.tick < self.gateways[target].down_until || self.live_machine(target).is_some() {
                self.dials[machine] = Some(self.tick + REDIAL);
                continue;
            }
            self.end_session(target);
            self.gateways[target].session =
                Some(Session { machine, died: None, memory: Memory::default(), contested: None });
            self.gateways[target].is_busy_for_another = true;
            self.dials[machine] = None;
        }
    }

    fn live_machine(&self, gateway: usize) -> Option<usize> {
        self.gateways[gateway].session.as_ref().filter(|session| session.died.is_none()).map(|session| session.machine)
    }

    fn serve_api(&mut self) {
        let before = self.stored;
        let tick = self.tick;
        for write in self.writes.extract_if(.., |write| write.lands <= tick) {
            let is_accepted = self.rules == Rules::OfRelease020 || write.on_version == self.stored.version;
            if is_accepted {
                (self.stored.version, self.stored.holder) = (self.stored.version + 1, Some(write.holder));
            }
            if let Some(Busy::Write { ends, holder, accepted }) = &mut self.gateways[write.by].busy
                && *holder == write.holder
            {
                (*ends, *accepted) = (tick, is_accepted);
            }
        }
        // The edge writes its status now and then, and Kubernetes notices a dead pod only after a while.
        self.stored.version += u32::from(self.rng.u32(..100) == 0);
        if self.rng.u32(..15) == 0 {
            self.stored.ready = self.gateways.each_ref().map(|gateway| tick >= gateway.down_until);
        }
        for gateway in &mut self.gateways {
            if self.stored != before {
                gateway.events.push_back(((tick + self.rng.u32(1..4)).max(gateway.watch_late_until), self.stored));
            }
            while let Some((_, view)) = gateway.events.pop_front_if(|(due, _)| *due <= tick) {
                gateway.view = view;
            }
        }
    }

    fn verdict(&mut self, number: usize, asker: Asker) -> Verdict {
        let now = self.start + Duration::from_millis(100) * self.tick;
        let gateway = &mut self.gateways[number];
        let mut replicas = Replicas::default();
        let state = |it: usize| if gateway.view.ready[it] { PodState::Ready } else { PodState::NotReady };
        replicas.replace((0..3).map(|it| Replica { ip: ip(it), source: Source::Pod(state(it)) }).collect(), now);
        let absent = Tunnel::AbsentFor(Duration::from_millis(100) * (self.tick - gateway.lost));
        let facts = Facts {
            own: Some(ip(number)),
            tunnel: if gateway.session.is_some() { Tunnel::Open } else { absent },
            is_second_machine: gateway.session.as_ref().is_some_and(|it| it.memory.reported.is_some()),
            holder: gateway.view.holder,
            condition: Some(Reason::Connected),
            is_outdated: false,
            replicas: &replicas,
            patience: Duration::from_secs(8),
            now,
        };
        match gateway.session.as_mut() {
            Some(session) if self.rules == Rules::OfRelease020 => {
                let step =
                    if asker == Asker::Request { Step::Nothing } else { step_of_0_2_0(&facts, session, self.tick) };
                Verdict { route: Route::Serve, step }
            }
            Some(session) if asker == Asker::Publisher => decide(&facts, &mut session.memory),
            _ => decide(&facts, &mut Memory::default()),
        }
    }

    /// Does what the publisher does.
    fn work(&mut self, number: usize) {
        let tick = self.tick;
        let is_alive = self.live_machine(number).is_some();
        let gateway = &mut self.gateways[number];
        let memory = gateway.session.as_mut().map(|it| &mut it.memory).filter(|_| !gateway.is_busy_for_another);
        match gateway.busy {
            _ if tick < gateway.down_until => return,
            Some(Busy::Ping { ends } | Busy::Write { ends, .. } | Busy::Pause { ends }) if tick < ends => return,
            Some(Busy::Ping { .. }) => memory.into_iter().for_each(|memory| memory.pinged(is_alive)),
            Some(Busy::Write { holder, accepted, .. }) => {
                memory.into_iter().for_each(|memory| memory.wrote(accepted.then_some(holder)));
                gateway.busy = Some(Busy::Pause { ends: tick + if accepted { 3 } else { self.rng.u32(3..40) } });
                return;
            }
            Some(Busy::Pause { .. }) | None => {}
        }
        (gateway.busy, gateway.is_busy_for_another) = (None, false);
        let step = self.verdict(number, Asker::Publisher).step;
        let gateway = &mut self.gateways[number];
        match step {
            Step::Nothing | Step::Wait(_) => {}
            Step::Ping => gateway.busy = Some(Busy::Ping { ends: tick + if is_alive { 1 } else { PING_WAIT } }),
            Step::GiveUp => self.end_session(number),
            Step::Report(_) => {
                let now = self.start + Duration::from_millis(100) * tick;
                gateway.session.iter_mut().for_each(|session| session.memory.reported(now));
                self.has_reported = true;
            }
            Step::Write(change) => {
                let holder = change.applied_to(gateway.view.holder, Some(ip(number)), None);
                let fails = tick < gateway.writes_fail_until;
                gateway.busy =
                    Some(Busy::Write { ends: tick + if fails { 1 } else { WRITE_TIMEOUT }, holder, accepted: false });
                let lands = (tick + 1).max(gateway.writes_late_until);
                self.writes.extend((!fails).then_some(Write {
                    lands,
                    by: number,
                    on_version: gateway.view.version,
                    holder,
                }));
            }
        }
    }

    fn check(&mut self) {
        let named = self.stored.holder.and_then(|holder| holder.address).map(gateway_at);
        let holding = named.and_then(|gateway| Some((gateway, self.live_machine(gateway)?)));
        let is_in_touch = |it: &Gateway| {
            self.tick >= it.watch_late_until.max(it.writes_fail_until).max(it.writes_late_until)
                && self.stored.ready == it.view.ready
        };
        let is_rightful = |(gateway, machine): &(usize, usize)| {
            self.live_machine(*gateway) == Some(*machine)
                && is_in_touch(&self.gateways[*gateway])
                && self.stored.ready[*gateway]
        };
        let is_calm = self.gateways.iter().all(|it| it.view == self.stored && it.busy.is_none())
            && self.stored.holder.is_some_and(|holder| holder.challenger.is_none());
        self.rightful = self.rightful.filter(is_rightful).or(holding.filter(|it| is_calm && is_rightful(it)));

        // A pooled connection can be at any gateway.
        let mut is_served = false;
        let up: Vec<_> = (0..3).filter(|gateway| self.tick >= self.gateways[*gateway].down_until).collect();
        for gateway in up {
            if self.verdict(gateway, Asker::Request).route != Route::Serve {
                continue;
            }
            let machine = self.live_machine(gateway);
            is_served |= machine.is_some() && named == Some(gateway);
            match (self.rightful, machine) {
                (Some((_, first)), Some(machine)) if machine != first => self.flaws.insert(Flaw::WrongMachine),
                (Some(_), None) => self.flaws.insert(Flaw::DeadTunnel),
                _ => false,
            };
        }

        let has_clone = self.dials.len() > 1;
        let settled_by = self.quiet_from.max(FAULTS_UNTIL) + if has_clone { CLONE_SETTLES_IN } else { SETTLES_IN };
        let are_apart = (0..3).filter_map(|gateway| self.live_machine(gateway)).count() > 1;
        self.clones_apart_for = if are_apart && self.tick > self.quiet_from { self.clones_apart_for + 1 } else { 0 };
        for (flaw, is_seen) in [
            (Flaw::SettlesLate, self.tick >= settled_by && !is_served),
            (Flaw::FalseReport, self.has_reported && !has_clone),
            (Flaw::CloneNotReported, self.clones_apart_for > SETTLES_IN && !self.has_reported),
        ] {
            self.flaws.extend(is_seen.then_some(flaw));
        }
    }
}

fn step_of_0_2_0(facts: &Facts<'_>, session: &mut Session, tick: u32) -> Step {
    let rival = facts.holder.and_then(|holder| holder.address).filter(|holder| Some(*holder) != facts.own);
    match (rival, session.memory.has_answered) {
        (None, _) if facts.holder.is_some() => Step::Nothing,
        (None, _) => Step::Write(Change::Claim),
        (Some(_), None | Some(false)) => Step::Ping,
        (Some(rival), _) if session.contested.is_some_and(|contested| tick < contested + 600) => Step::Report(rival),
        (Some(_), _) => {
            session.contested = Some(tick);
            Step::Write(Change::Claim)
        }
    }
}

#[test]
fn three_gateways_settle_serve_one_machine_and_report_only_clones() {
    for seed in 0..SEEDS {
        assert_eq!(World::run(Rules::Current, seed), BTreeSet::new(), "seed {seed}");
    }
}

#[test]
fn the_simulation_catches_the_faults_of_release_0_2_0() {
    let flaws: BTreeSet<_> = (0..SEEDS / 4).flat_map(|seed| World::run(Rules::OfRelease020, seed)).collect();
    assert!(
        flaws.is_superset(&[Flaw::SettlesLate, Flaw::DeadTunnel, Flaw::WrongMachine, Flaw::FalseReport].into()),
        "{flaws:?}"
    );
}

#[test]
fn a_holder_that_cannot_answer_is_not_challenged_and_its_edge_is_waited_for() {
    use PodState::{NotReady, Ready, Stopping};
    let now = Instant::now();
    let patience = Duration::from_secs(8);
    // The holder's pod, generation and condition; the step with a tunnel here; the route without one.
    for (state, generation, condition, change, route) in [
        (Ready, 1, Reason::Connected, Change::Challenge, Route::PassOn(ip(1))),
        (Ready, 0, Reason::Connected, Change::Claim, Route::PassOn(ip(1))),
        (Ready, 1, Reason::Lost, Change::Claim, Route::Fail),
        (Stopping, 1, Reason::Connected, Change::Claim, Route::PassOn(ip(1))),
        (NotReady, 1, Reason::Connected, Change::Claim, Route::Seek(now + patience)),
    ] {
        let mut replicas = Replicas::of(&[(1, Source::Pod(Ready))]);
        replicas.replace(vec![Replica { ip: ip(1), source: Source::Pod(state) }], now);
        let mut holder = Holder::new(Some(ip(1)), None);
        holder.generation = generation;
        let (own, holder, condition) = (Some(ip(0)), Some(holder), Some(condition));
        let facts = |tunnel| Facts {
            own,
            tunnel,
            is_second_machine: false,
            holder,
            condition,
            is_outdated: false,
            replicas: &replicas,
            patience,
            now,
        };
        let mut memory = Memory::default();
        assert_eq!(decide(&facts(Tunnel::Open), &mut memory).step, Step::Ping);
        memory.pinged(true);
        assert_eq!(decide(&facts(Tunnel::Open), &mut memory).step, Step::Write(change), "{state:?} {generation}");
        assert_eq!(decide(&facts(Tunnel::AbsentFor(Duration::from_hours(1))), &mut memory).route, route, "{state:?}");
    }
}
