// FlashAttention on tiles of 64 queries by 64 keys. Scores are held transposed, with a query in
// each lane, so the softmax needs no sums across a vector, and keys and values no transposing.
//
// In forward a task owns a block of one sequence's queries, and in backward a block of its keys.
// A query's gradient gathers over the blocks, which add to it in order, so nothing depends on the
// threads and no score is computed twice.

#include "rondo/kernels/attention.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <memory>
#include <vector>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/relay.h"
#include "rondo/kernels/cpu/scratch.h"
#include "rondo/kernels/cpu/token_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/attention_tiles-inl.h"
#include "rondo/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

bool reaches(const Attention& op, Tokens queries, Tokens keys) {
  return queries.begin - (keys.end - 1) < op.window;
}

// A tile of queries, and their softmax over the keys seen so far.
struct ForwardQueries {
  static constexpr int kTiles = 2;

  ForwardQueries(const Attention& op, Tokens range, int head, const HeadRows& staging,
                 TileMemory& memory)
      : tokens(range), queries(memory), out(memory) {
    staging.widen_from(query_heads(op, op.qkv, head, tokens));
    queries.transpose_from(staging, tokens);
    out.clear();
    float start = -FLT_MAX;  // finite, so that a tile of which a query sees nothing makes no NaN
    if (op.sinks != nullptr) {
      convert(element_at(op.sinks, op.dtype, head), op.dtype, &start, DType::fp32, 1);
      std::fill_n(sums, kTile, 1.0F);
    }
    std::fill_n(maxima, kTile, start);
  }

  Tokens tokens;
  HeadColumns queries, out;
  float maxima[kTile];  // of the scaled scores
  float sums[kTile] = {};
};

// Turns scores into weights relative to each query's new maximum, and rescales what went before.
void update_softmax(const Attention& op, const Scores& scores, ForwardQueries& tile) {
  const Floats scale = splat(op.scale);
  const std::int64_t keys = scores.keys().size();
  for (std::int64_t lane = 0; lane < tile.tokens.size(); lane += kLanes) {
    Floats largest = splat(-HUGE_VALF);
    for (std::int64_t key = 0; key < keys; ++key)
      largest = hn::Max(largest, load(scores.of_key(key) + lane));
    const Floats old_maximum = load(tile.maxima + lane);
    const Floats maximum = hn::Max(old_maximum, largest * scale);
    Floats sum = splat(0);
    for (std::int64_t key = 0; key < keys; ++key) {
      float* score = scores.of_key(key) + lane;
      const Floats weight = exponential(hn::MulSub(load(score), scale, maximum));
      store(score, weight);
      sum += weight;
    }
    const Floats correction = exponential(old_maximum - maximum);
    store(tile.maxima + lane, maximum);
    store(tile.sums + lane, hn::MulAdd(load(tile.sums + lane), correction, sum));
    tile.out.scale_lanes(lane, correction);
  }
}

// A tile of queries of one head, with all that backward reads of them.
struct BackwardQueries {
  static constexpr int kTiles = 4;

  explicit BackwardQueries(TileMemory& memory)
      : queries(memory), dout(memory), query_columns(memory), dout_columns(memory) {}

  void read(const AttentionBackward& backward, Tokens range, int head) {
    const Attention& op = backward.op;
    tokens = range;
    queries.widen_from(query_heads(op, op.qkv, head, tokens));
    dout.widen_from(out_heads(op, backward.dout, head, tokens));
    query_columns.transpose_from(queries, tokens);
    dout_columns.transpose_from(dout, tokens);
    log_sum_exp = op.log_sum_exp + head * op.tokens + tokens.begin;
    delta = backward.delta + head * op.tokens + tokens.begin;
  }

  Tokens tokens;
  HeadRows queries, dout;
  HeadColumns query_columns, dout_columns;
  const float* log_sum_exp = nullptr;
  const float* delta = nullptr;
};

struct KeyGradients {
  static constexpr int kTiles = 2;

  explicit KeyGradients(TileMemory& memory) : dkeys(memory), dvalues(memory) {
    dkeys.clear();
    dvalues.clear();
  }

  HeadRows dkeys, dvalues;
};

// The softmax's weights for a pair of tiles, and the gradient of their unscaled scores.
class ScoreGradients {
 public:
  static constexpr int kTiles = 2;

  explicit ScoreGradients(TileMemory& memory) : weights_(memory), dscores_(memory) {}

  void compute(const Attention& op, const KeyTile& keys, const BackwardQueries& tile) {
    weights_.compute(keys.keys, keys.tokens, tile.query_columns, tile.tokens);
    weights_.mask(op.window);
    dscores_.compute(keys.values, keys.tokens, tile.dout_columns, tile.tokens);
    const Floats scale = splat(op.scale);
    const std::int64_t queries = tile.tokens.size();
    const std::int64_t key_count = keys.tokens.size();
    for (std::int64_t lane = 0; lane < queries; lane += kLanes) {
      const Floats log_sum_exp = InputRow(tile.log_sum_exp, DType::fp32, 0, queries).load(lane);
      const Floats delta = InputRow(tile.delta, DType::fp32, 0, queries).load(lane);
      float* score = weights_.of_key(0) + lane;
      float* dscore = dscores_.of_key(0) + lane;
      for (std::int64_t i = 0; i < key_count * kTileStride; i += kTileStride) {
        const Floats weight = exponential(hn::MulSub(load(score + i), scale, log_sum_exp));
        store(score + i, weight);
        store(dscore + i, weight * (load(dscore + i) - delta) * scale);
      }
    }
  }

  void add_to_queries(const KeyTile& keys, const HeadColumns& dqueries) const {
    dscores_.add_over_keys(keys.keys, dqueries);
  }

  void add_to_keys(const BackwardQueries& tile, const KeyGradients& gradients) const {
    weights_.add_over_queries(tile.dout, gradients.dvalues);
    dscores_.add_over_queries(tile.queries, gradients.dkeys);
  }

 private:
  Scores weights_, dscores_;
};

}  // namespace

void forward_block(const Attention& op, const TokenBlock& block, int head) {
  const std::vector<Tokens> own = block.own.split(kTile);
  TileMemory memory(op, std::ssize(own) * ForwardQueries::kTiles + KeyTile::kTiles + 1);
  KeyTile keys(memory);
  const HeadRows& staging = keys.keys;
  Scores scores(memory);
  std::vector<ForwardQueries> tiles;
  tiles.reserve(own.size());
  for (const Tokens tokens : own) tiles.emplace_back(op, tokens, head, staging, memory);

  for (const Tokens tokens : Tokens{block.sequence.begin, block.own.end}.split(kTile)) {
    if (!reaches(op, block.own, tokens)) continue;
    keys.read(op, tokens, head / (op.heads.query / op.heads.key_value));
    for (ForwardQueries& tile : tiles) {
      if (tile.tokens.begin < tokens.begin || !reaches(op, tile.tokens, tokens)) continue;
      scores.compute(keys.keys, tokens, tile.queries, tile.tokens);
      scores.mask(op.window);
      update_softmax(op, scores, tile);
      scores.add_over_keys(keys.values, tile.out);
    }
  }

  for (const ForwardQueries& tile : tiles) {
    for (std::int64_t lane = 0; lane < tile.tokens.size(); lane += kLanes)
      tile.out.scale_lanes(lane, splat(1) / load(tile.sums + lane));
    tile.out.transpose_into(staging, tile.tokens);
    staging.narrow_into(out_heads(op, op.out, head, tile.tokens));
    float* log_sum_exp = op.log_sum_exp + head * op.tokens + tile.tokens.begin;
    for (std::int64_t i = 0; i < tile.tokens.size(); ++i)
      log_sum_exp[i] = tile.maxima[i] + std::log(tile.sums[i]);
  }
}

void compute_deltas(const AttentionBackward& backward, Tokens tokens) {
  const Attention& op = backward.op;
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int head = 0; head < op.heads.query; ++head) {
      const std::int64_t first = (token * op.heads.query + head) * op.heads.size;
      const InputRow out(op.out, op.dtype, first, op.heads.size);
      const InputRow dout(backward.dout, op.dtype, first, op.heads.size);
      Floats sum = splat(0);
      for (std::int64_t i = 0; i < out.size(); i += kLanes)
        sum = hn::MulAdd(out.load(i), dout.load(i), sum);
      backward.delta[head * op.tokens + token] = sum_of(sum);
    }
  }
}

void backward_block(const AttentionBackward& backward, const TokenBlock& block, int key_head,
                    const Relay::Leg& leg) {
  const Attention& op = backward.op;
  const std::vector<Tokens> own = block.own.split(kTile);
  TileMemory memory(op, std::ssize(own) * (KeyTile::kTiles + KeyGradients::kTiles) +
                            BackwardQueries::kTiles + ScoreGradients::kTiles);
  std::vector<KeyTile> keys;
  std::vector<KeyGradients> key_gradients;
  for (const Tokens tokens : own) {
    keys.emplace_back(memory).read(op, tokens, key_head);
    key_gradients.emplace_back(memory);
  }
  BackwardQueries queries(memory);
  ScoreGradients pair(memory);

  // From the last query back, since that is the end which all the blocks have in common.
  const std::vector<Tokens> seeing = Tokens{block.own.begin, block.sequence.end}.split(kTile);
  const int group = op.heads.query / op.heads.key_value;
  const std::int64_t slot_size = op.heads.size * kTileStride;
  float* sums = leg.sums(ceil_div(block.sequence.size(), kTile) * group * slot_size);
  for (std::int64_t slot = 0; slot < std::ssize(seeing) * group; ++slot) {
    const std::size_t tile = seeing.size() - 1 - slot / group;
    const int head = key_head * group + static_cast<int>(slot % group);
    if (reaches(op, seeing[tile], block.own)) queries.read(backward, seeing[tile], head);
    leg.move_to(slot);
    const HeadColumns dqueries(op.heads.size, sums + slot * slot_size);
    if (block.own.begin == block.sequence.begin) dqueries.clear();
    for (std::size_t k = 0; k < own.size() && k <= tile; ++k) {
      if (!reaches(op, seeing[tile], own[k])) continue;
      pair.compute(op, keys[k], queries);
      pair.add_to_queries(keys[k], dqueries);
      pair.add_to_keys(queries, key_gradients[k]);
    }
    if (tile >= own.size()) continue;  // a later block has more to add
    const HeadRows& staging = queries.queries;
    dqueries.transpose_into(staging, seeing[tile]);
    staging.narrow_into(query_heads(op, backward.dqkv, head, seeing[tile]));
  }

  for (std::size_t k = 0; k < own.size(); ++k) {
    key_gradients[k].dkeys.narrow_into(key_heads(op, backward.dqkv, key_head, own[k]));
    key_gradients[k].dvalues.narrow_into(value_heads(op, backward.dqkv, key_head, own[k]));
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(forward_block);
HWY_EXPORT(compute_deltas);
HWY_EXPORT(backward_block);

using HWY_NAMESPACE::kTile;

// Larger blocks read less, so they are as large as leaves enough tasks for that many heads.
std::vector<TokenBlock> blocks_for(const Attention& op, int heads, std::int64_t most_tiles) {
  constexpr std::int64_t kWantedTasks = 24;
  const std::int64_t tiles =
      std::clamp<std::int64_t>(op.tokens * heads / (kWantedTasks * kTile), 2, most_tiles);
  return token_blocks(op, tiles * kTile);
}

struct BackwardTask {
  const TokenBlock* block;
  int key_head;
  std::int64_t place;  // in the relay of its sequence and head
  std::shared_ptr<Relay> relay;
};

std::vector<BackwardTask> backward_tasks(const std::vector<TokenBlock>& blocks, int key_heads) {
  std::vector<BackwardTask> tasks;
  for (int head = 0; head < key_heads; ++head) {
    for (const TokenBlock& block : blocks) {
      if (block.own.begin == block.sequence.begin) {
        const std::int64_t legs = ceil_div(block.sequence.size(), block.own.size());
        tasks.push_back({&block, head, 0, std::make_shared<Relay>(legs)});
      } else {
        tasks.push_back({&block, head, tasks.back().place + 1, tasks.back().relay});
      }
    }
  }
  return tasks;
}

}  // namespace

void AttentionForward::cpu() const {
  const std::vector<TokenBlock> blocks = blocks_for(op, op.heads.query, 4);
  parallel_for(std::ssize(blocks) * op.heads.query, 1, [&](std::int64_t index, std::int64_t) {
    const auto head = static_cast<int>(index / blocks.size());
    HWY_DYNAMIC_DISPATCH(forward_block)(op, blocks[index % blocks.size()], head);
  });
}

void AttentionBackward::cpu() const {
  parallel_for(op.tokens, kTile, [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(compute_deltas)(*this, Tokens{begin, end});
  });
  const std::vector<TokenBlock> blocks = blocks_for(op, op.heads.key_value, 8);
  std::vector<BackwardTask> tasks = backward_tasks(blocks, op.heads.key_value);
  std::atomic<std::size_t> next = 0;  // a relay's tasks must start in order
  parallel_for(std::ssize(tasks), 1, [&](std::int64_t, std::int64_t) {
    const BackwardTask task = std::move(tasks[next++]);  // so a relay's sums go with its last task
    const Relay::Leg leg(*task.relay, task.place);
    HWY_DYNAMIC_DISPATCH(backward_block)(*this, *task.block, task.key_head, leg);
  });
}

void SinksBackward::cpu() const {
  const Attention& op = done.op;
  parallel_for(op.heads.query, 1, [&](std::int64_t head, std::int64_t) {
    float sink = 0;
    convert(element_at(op.sinks, op.dtype, head), op.dtype, &sink, DType::fp32, 1);
    double sum = 0;
    for (std::int64_t i = head * op.tokens; i < (head + 1) * op.tokens; ++i)
      sum += std::exp(sink - op.log_sum_exp[i]) * done.delta[i];
    dsinks[head] -= static_cast<float>(sum);
  });
}

}  // namespace rondo
#endif
