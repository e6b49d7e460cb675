"""Trees of drafted tokens. Node 0 is a request's last token, and row i of a mask marks node i and its ancestors."""

import torch


def reconstruct_indices_from_tree_mask(masks, lengths, positions, index, first_child, next_sibling, batch, size):
    trees = masks.flatten()[: batch * size * size].view(batch, size, size).tril(-1)
    positions.copy_((trees.sum(-1) + lengths[:, None]).flatten())
    index.copy_(torch.arange(batch * size).view_as(index))
    first_child.fill_(-1)
    next_sibling.fill_(-1)
    for i, tree in enumerate(trees.tolist()):
        for node in range(size - 1, 0, -1):
            if ancestors := [other for other in range(node) if tree[node][other]]:
                next_sibling[i, node] = first_child[i, ancestors[-1]]
                first_child[i, ancestors[-1]] = node


def build_tree_kernel_efficient_cpu(expanded, chosen, lengths, masks, positions, *rest):
    """Build the masks of a drafter's trees. Candidate c continues `expanded[c // branches]`, or at first the root."""
    index, first_child, next_sibling, branches, _steps, size, _mode = rest
    batch = len(lengths)
    trees = masks[: batch * size * size].view(batch, size, size).copy_(torch.eye(size))
    for i, candidates in enumerate(chosen.tolist()):
        for node, candidate in enumerate(candidates, 1):
            group = candidate // branches
            trees[i, node] |= trees[i, 1 + candidates.index(int(expanded[i, group])) if group else 0].clone()
    reconstruct_indices_from_tree_mask(masks, lengths, positions, index, first_child, next_sibling, batch, size)


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    """Follow each tree for as long as a child is the token that the model chose."""
    index, first_child, next_sibling = (links[f"retrive_{name}"] for name in ("index", "next_token", "next_sibling"))
    for i in range(len(candidates)):
        node, depth = 0, 0
        while node != -1 and depth < accept_index.shape[1]:
            at = accept_index[i, depth] = index[i, node]
            chosen = predicts[at] = target_predict.flatten()[at]
            accept_token_num[i] = depth
            node, depth = int(first_child[i, node]), depth + 1
            while node != -1 and candidates[i, node] != chosen:
                node = int(next_sibling[i, node])


def fill_bonus_tokens_cpu(accepted, counts, last_tokens, width):
    last_tokens.copy_(accepted.flatten()[torch.arange(len(counts)) * width + counts - 1])


def fill_accept_out_cache_loc_cpu(accept_index, slots, accepted_slots):
    accepted = accept_index[accept_index >= 0]
    accepted_slots[: len(accepted)] = slots[accepted]


def rotate_input_ids_cpu(*_):
    raise NotImplementedError("SGLang imports this, but calls it only for a drafter of several layers")
