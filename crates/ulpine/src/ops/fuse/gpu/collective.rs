//! Reductions and scans of a tile's rows, in the order of the one tree: within a thread, then across lanes, warps and
//! blocks.

use smallvec::SmallVec;
use ulpine_kernel::prelude::*;

use super::addressing::Thread;
use super::kernel::Cells;
use super::lookback::Chain;
use super::tile::Reach;
use crate::expr::gpu::{apply, extreme};
use crate::expr::program::{Action, Extent, Primitive, Step};
use crate::ops::fuse::geometry::{ALONG, ROWS};

type Value = Val<Untyped>;

/// What a thread holds of one row: stretches of neighbours. Between two of them lie the other lanes' stretches.
type Share = Vec<Vec<Value>>;

/// A collective step's operation.
#[derive(Clone, Copy)]
pub(super) struct Combiner {
    primitive: Primitive,
    pub identity: Value,
    is_ordered: bool,
}

impl Combiner {
    fn of(action: Action, dtype: DType) -> Combiner {
        let step = Step { action, operands: SmallVec::new(), dtype, extent: Extent::Row };
        let primitive = if let Action::Reduce(primitive) = action { primitive } else { Primitive::Add };
        Combiner { primitive, identity: constant_of(dtype, step.identity()), is_ordered: step.depends_on_order() }
    }

    fn both(self, a: Value, b: Value) -> Value {
        apply(self.primitive, a.dtype(), &[a, b])
    }

    fn tree(self, leaves: &[Value]) -> Value {
        if self.primitive != Primitive::Add && leaves[0].dtype().is_float() {
            return extreme(self.primitive, leaves);
        }
        match leaves.split_at(leaves.len().next_power_of_two() / 2) {
            ([], only) => only[0],
            (left, right) => self.both(self.tree(left), self.tree(right)),
        }
    }

    /// For each leaf, `start` combined with the leaves before it.
    fn starts(self, leaves: &[Value], start: Value) -> Vec<Value> {
        match leaves.split_at(leaves.len().next_power_of_two() / 2) {
            ([], _) => vec![start],
            (left, right) => [self.starts(left, start), self.starts(right, self.both(start, self.tree(left)))].concat(),
        }
    }

    /// The total over the lanes that differ in `lane_bits`, and what this lane met on the way at each bit.
    pub(super) fn climb(self, mut total: Value, lane_bits: u32) -> (Value, Vec<(u32, Value)>) {
        let mut siblings = Vec::new();
        for bit in (0..target().lanes.ilog2()).map(|place| 1 << place).filter(|bit| lane_bits & bit != 0) {
            let sibling = total.shuffle_xor(bit);
            total = self.both(total, sibling);
            siblings.push((bit, sibling));
        }
        (total, siblings)
    }

    /// `start` combined with the lanes before this one, from what [`climb`](Self::climb) met.
    pub(super) fn descend(self, start: Value, siblings: &[(u32, Value)]) -> Value {
        let step = |start, &(bit, sibling): &(u32, Value)| {
            select((thread_index() & bit).ne(0), self.both(start, sibling), start)
        };
        siblings.iter().rev().fold(start, step)
    }

    /// The total of a warp's shares of one row.
    fn warp_total(self, share: &Share, lane_bits: u32) -> Value {
        if !self.is_ordered {
            return self.climb(self.tree(&share.concat()), lane_bits).0;
        }
        let mut totals: Vec<_> = share.iter().map(|stretch| self.tree(stretch)).collect();
        // Each exchange serves two stretches, one in each lane of a pair, until the low bits of a lane's index say
        // which stretch it is summing. That takes one shuffle for each stretch, where a climb takes five.
        let stretch_bits = totals.len() as u32 - 1;
        for bit in (0..totals.len().ilog2()).map(|place| 1u32 << place) {
            let is_upper = (thread_index() & bit).ne(0);
            let exchange = |pair: &[Value]| {
                let (kept, sent) = (select(is_upper, pair[1], pair[0]), select(is_upper, pair[0], pair[1]));
                self.both(kept, sent.shuffle_xor(bit))
            };
            totals = totals.chunks(2).map(exchange).collect();
        }
        self.climb(self.climb(totals[0], lane_bits & !stretch_bits).0, stretch_bits).0
    }
}

/// The totals of the warps that share a row.
struct WarpTotals {
    first: Shared<Untyped>,
    stride: u32,
    warps: u32,
}

impl WarpTotals {
    fn subtree(&self, first: Shared<Untyped>, warps: u32, combiner: Combiner) -> Value {
        combiner.tree(&Vec::from_iter((0..warps).map(|warp| first.plus(warp * self.stride).load())))
    }

    fn all(&self, combiner: Combiner) -> Value {
        self.subtree(self.first, self.warps, combiner)
    }

    /// `start` combined with the warps before `own`: one subtree for each bit of that number.
    fn before(&self, own: Val<u32>, start: Value, combiner: Combiner) -> Value {
        (0..self.warps.next_power_of_two().ilog2()).rev().map(|place| 1u32 << place).fold(start, |start, size| {
            let is_set = (own & size).ne(0);
            let first = self.first.at(select(is_set, own & !(2 * size - 1), 0) * self.stride);
            select(is_set, combiner.both(start, self.subtree(first, size, combiner)), start)
        })
    }
}

impl Thread<'_> {
    /// The bits of a lane's index that run along a row, and how many warps share a row.
    fn sharing(&self) -> (u32, u32) {
        let (tile, lanes) = (&self.kernel.tile, target().lanes);
        let [rows, along] = tile.threads.map(|threads| threads as u32);
        let between = if tile.across { rows } else { 1 };
        let in_warp = along.min((lanes / between).max(1));
        ((in_warp - 1) * between, along / in_warp)
    }

    /// This thread's warp among those that share its row.
    fn warp(&self) -> Val<u32> {
        self.within[ALONG] / (self.kernel.tile.threads[ALONG] as u32 / self.sharing().1)
    }

    /// One for each row that the thread has a part of.
    fn shares(&self, mut value: impl FnMut(usize, usize) -> Value) -> Vec<Share> {
        let (steps, vector) = (self.kernel.tile.steps, self.kernel.tile.vector);
        if self.kernel.tile.across {
            (0..vector).map(|element| vec![(0..steps).map(|step| value(step, element)).collect()]).collect()
        } else {
            vec![(0..steps).map(|step| (0..vector).map(|element| value(step, element)).collect()).collect()]
        }
    }

    /// Publishes each of `totals` to the warps that share its row.
    fn gather(&self, totals: &[Value]) -> Vec<WarpTotals> {
        let (tile, (lane_bits, warps)) = (&self.kernel.tile, self.sharing());
        // Lanes that hold different rows use different banks.
        let rows = tile.threads[ROWS] as u32;
        let (row_step, warp_step) = if tile.across { (1, rows) } else { (warps, 1) };
        let place =
            |total: &Value| shared_array_of("totals", total.dtype(), rows * warps).at(self.within[ROWS] * row_step);
        let (places, own): (Vec<_>, _) = (totals.iter().map(place).collect(), self.warp() * warp_step);
        when((thread_index() & lane_bits).eq(0), || {
            places.iter().zip(totals).for_each(|(place, &total)| place.at(own).store(total));
        });
        sync_block();
        places.into_iter().map(|first| WarpTotals { first, stride: warp_step, warps }).collect()
    }

    /// The results of a round's steps, whose operands are among `cells`.
    pub(super) fn round(&mut self, steps: &[&Step], cells: &[Cells], is_last: bool) -> Vec<Cells> {
        let tile = self.kernel.tile;
        let reduction = |step: &&Step| {
            let (Action::Reduce(primitive) | Action::Locate(primitive)) = step.action else { unreachable!("a scan") };
            let operand = &cells[step.operands[0]];
            (Combiner::of(Action::Reduce(primitive), operand.at(0, 0).dtype()), operand)
        };
        let mut results = self.reduce(&Vec::from_iter(steps.iter().map(reduction)), is_last);
        for (step, result) in steps.iter().zip(&mut results) {
            let (Action::Locate(_), &[keys, positions]) = (step.action, &step.operands[..]) else { continue };
            let least = Combiner::of(Action::Reduce(Primitive::Min), step.dtype);
            let candidates = Cells::from_fn([tile.steps, tile.vector], |step, element| {
                let is_found = cells[keys].at(step, element).eq(result.at(step, element));
                select(is_found, cells[positions].at(step, element), least.identity)
            });
            *result = self.reduce(&[(least, &candidates)], is_last).remove(0);
        }
        results
    }

    /// The results of reductions that share their barriers, each given with its operand.
    fn reduce(&mut self, round: &[(Combiner, &Cells)], is_last: bool) -> Vec<Cells> {
        self.forget_bounds();
        let tile = self.kernel.tile;
        let inside =
            Cells::from_fn([tile.steps, tile.vector], |step, element| self.is_inside(ALONG, step, element).untyped());
        let is_cut_in_stretch = tile.across || self.kernel.is_ragged;
        let (mut combiners, mut totals) = (Vec::new(), Vec::new());
        for &(combiner, cells) in round {
            let masked = |step, element, value| select(inside.at(step, element).typed(), value, combiner.identity);
            let shares = if is_cut_in_stretch {
                self.shares(|step, element| masked(step, element, cells.at(step, element)))
            } else {
                let whole = self.shares(|step, element| cells.at(step, element)).remove(0);
                vec![
                    whole
                        .iter()
                        .enumerate()
                        .map(|(step, stretch)| vec![masked(step, 0, combiner.tree(stretch))])
                        .collect(),
                ]
            };
            for share in &shares {
                combiners.push(combiner);
                totals.push(combiner.warp_total(share, self.sharing().0));
            }
        }
        if self.sharing().1 > 1 {
            let of_warps = self.gather(&totals);
            totals = of_warps.iter().zip(&combiners).map(|(totals, &combiner)| totals.all(combiner)).collect();
        }
        if tile.reach == Reach::Cluster {
            totals = self.cluster_totals(&combiners, &totals, is_last);
        }
        let rows = totals.len() / round.len();
        totals.chunks(rows).map(|totals| Cells::of([1, rows], totals.to_vec())).collect()
    }

    /// Elements past the row's end come after all that matter, so they need no mask.
    pub(super) fn scan(&mut self, step: &Step, cells: &Cells, start: &Cells, chain: Option<Chain>) -> Cells {
        let (tile, combiner, (lane_bits, warps)) =
            (self.kernel.tile, Combiner::of(step.action, step.dtype), self.sharing());
        let shares = self.shares(|step, element| cells.at(step, element));
        let mut starts: Vec<_> = (0..shares.len()).map(|row| start.at(0, row)).collect();
        if warps > 1 {
            let totals: Vec<_> = shares.iter().map(|share| combiner.warp_total(share, lane_bits)).collect();
            for (of_warps, start) in self.gather(&totals).iter().zip(&mut starts) {
                if let (Some(chain), Reach::Chain(levels)) = (chain, tile.reach) {
                    *start = chain.start_of(self.segment.cast(), of_warps.all(combiner), levels, combiner);
                }
                *start = of_warps.before(self.warp(), *start, combiner);
            }
        }

        // Each stretch is finished before the next is begun, or what all their climbs met would fill the registers.
        let finish = |(share, start): (&Share, Value)| -> Share {
            let mut totals = Vec::new();
            let stretches = share.iter().map(|stretch| {
                let (total, siblings) = combiner.climb(combiner.tree(stretch), lane_bits);
                totals.push(total);
                let start = combiner.starts(&totals, start)[totals.len() - 1];
                combiner.starts(stretch, combiner.descend(start, &siblings))
            });
            stretches.collect()
        };
        let results: Vec<_> = shares.iter().zip(starts).map(finish).collect();
        Cells::from_fn([tile.steps, tile.vector], |step, element| {
            if tile.across { results[element][0][step] } else { results[0][step][element] }
        })
    }

    /// Combines each block's `totals` over the cluster.
    fn cluster_totals(&self, combiners: &[Combiner], totals: &[Value], is_last: bool) -> Vec<Value> {
        let (tile, most) = (&self.kernel.tile, target().cluster_blocks);
        let place = |total: &Value| {
            shared_array_of("block_total", total.dtype(), tile.threads[ROWS] as u32).at(self.within[ROWS])
        };
        let places: Vec<_> = totals.iter().map(place).collect();
        when(self.within[ALONG].eq(0), || places.iter().zip(totals).for_each(|(place, &total)| place.store(total)));
        sync_cluster_shared();

        // A warp's lanes along a row share out the blocks, and each takes neighbours.
        let lane_bits = self.sharing().0;
        let readers = most.min(1 << lane_bits.count_ones());
        let (first, reader_bits) =
            (self.within[ALONG] % readers * (most / readers), (readers - 1) << lane_bits.trailing_zeros().min(31));
        let of_all = |(combiner, place): (&Combiner, &Shared<Untyped>)| {
            let of_block = |further: u32| {
                let (rank, theirs) = (first + further, Var::new(combiner.identity));
                when(rank.lt(cluster_blocks()), || theirs.set(place.in_block(rank).load()));
                theirs.get()
            };
            combiner.climb(combiner.tree(&(0..most / readers).map(of_block).collect::<Vec<_>>()), reader_bits).0
        };
        let totals = combiners.iter().zip(&places).map(of_all).collect();
        if is_last {
            // No block may end while another still reads its memory.
            sync_cluster_shared();
        }
        totals
    }
}
