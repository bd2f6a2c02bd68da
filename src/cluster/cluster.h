/* One process of a job that serves a split: rank i runs stage i, and rank 0 has the engine too. */
#pragma once

#include "session/session.h"

typedef struct cluster cluster;

/* The strings must outlive the cluster. */
typedef struct cluster_options {
    const char *split;    /* its folder, or the model's hf:// reference */
    const char *split_id; /* or NULL */
    double timeout;       /* seconds for which a stage may be silent */
} cluster_options;

/* Whether this process is to serve a split rather than a whole model. */
bool cluster_is_wanted(const cluster_options *options);
/* Starts MPI, unless this is the only process. */
cluster *cluster_join(const cluster_options *options, error *err);
bool cluster_leads(const cluster *self);
/* For rank 0: checks every stage's manifest, and opens the first shard. Starting the provider's backend loads
 * all the stages. */
bool cluster_lead(cluster *self, model_provider *out, error *err);
/* For the others: loads this rank's stage and runs it until rank 0 is done. Of the options, only the choice
 * of device, threads and memory for weights is this rank's own. */
bool cluster_follow(cluster *self, const backend_options *options, error *err);
/* After the backend is destroyed. If `failure` is not NULL, or another stage has failed, a job of several
 * processes ends here with status 1. Where it does return false, a failure that it has logged is left empty.
 */
bool cluster_leave(cluster *self, error *failure);
